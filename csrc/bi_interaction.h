// Bi-Interaction of a dense [B, F, K] tensor.
#pragma once

#include "dtype.h"

namespace fastfm {

struct Fields {
  const void* data;
  DType dtype;
  int64_t batch, count, dim;
  int64_t sample_stride, field_stride;
};

// out: [B, K].
void bi_interaction_forward(const Fields& x, void* out);

// grad_out: [B, K]; grad_x: [B, F, K].
void bi_interaction_backward(const Fields& x, const void* grad_out, void* grad_x);

}  // namespace fastfm
