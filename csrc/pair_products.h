// The input of PNN's MLP: a sample's embeddings, then the dot product of each pair i < j.
#pragma once

#include "fields.h"

namespace fastfm {

// out: [B, F * K + F (F - 1) / 2]. The dtype is float32 or float64.
void pair_products_forward(const Fields& x, void* out);

void pair_products_backward(const Fields& x, const void* grad_out, void* grad_x);

}  // namespace fastfm
