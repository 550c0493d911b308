// Bi-Interaction of a dense [B, F, K] tensor.
#pragma once

#include "fields.h"

namespace fastfm {

// out: [B, K].
void bi_interaction_forward(const Fields& x, void* out);

// grad_out: [B, K]; grad_x: [B, F, K].
void bi_interaction_backward(const Fields& x, const void* grad_out, void* grad_x);

}  // namespace fastfm
