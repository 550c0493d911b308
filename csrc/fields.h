// A dense [B, F, K] tensor: the embeddings of each sample's fields.
#pragma once

#include <algorithm>

#include "dtype.h"
#include "threads.h"

namespace fastfm {

struct Fields {
  const void* data;
  DType dtype;
  int64_t batch, count, dim;
  int64_t sample_stride, field_stride;

  // How many samples a thread takes at a time.
  int64_t per_task() const {
    constexpr int64_t kMinTaskElements = 1 << 15;
    return grain_for(batch, ceil_div(kMinTaskElements, std::max<int64_t>(1, count * dim)));
  }

  // The same, for a kernel that is bound by this many multiply-adds a sample.
  int64_t per_task(int64_t multiplies) const {
    constexpr int64_t kMinTaskMultiplies = 1 << 19;
    return std::max<int64_t>(
        1, grain_for(batch, ceil_div(kMinTaskMultiplies, std::max<int64_t>(1, multiplies))));
  }
};

}  // namespace fastfm
