// The sum over i < j of a_ij (x_i * x_j), with a = softmax over pairs of relu((x_i * x_j) @ w + b)
// @ h.
//
// x, the result and the gradients of both have x's dtype. The rest has that of its sums.
#pragma once

#include "fields.h"

namespace fastfm {

struct PairAttention {
  Fields x;
  const void *w, *b, *h;  // [K, units], [units] and [units]
  int64_t units;
};

// Each may be null, if it is not wanted.
struct PairAttentionGradients {
  void *x, *w, *b, *h;
};

void pair_attention_forward(const PairAttention& attention, void* out);

// Computes the forward again, a sample at a time.
void pair_attention_backward(const PairAttention& attention, const void* grad_out,
                             const PairAttentionGradients& gradients);

}  // namespace fastfm
