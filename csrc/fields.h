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

  // How many samples a thread takes at a time, in a kernel that is bound by memory.
  int64_t per_task() const { return grain(1 << 15, count * dim); }

  // The same, in one that is bound by this many multiply-adds a sample.
  int64_t per_task(int64_t multiplies) const { return grain(1 << 19, multiplies); }

  int64_t grain(int64_t least_work, int64_t work_per_sample) const {
    const int64_t least = ceil_div(least_work, std::max<int64_t>(1, work_per_sample));
    return std::max<int64_t>(1, grain_for(batch, least));
  }
};

}  // namespace fastfm
