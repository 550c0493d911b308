// relu(concat over heads of softmax(scale Q K^T) V + x @ wr), for each sample's fields.
//
// x, the result and the gradients of both have x's dtype. The rest has that of its sums.
#pragma once

#include <array>

#include "fields.h"

namespace fastfm {

struct FieldAttention {
  Fields x;
  std::array<const void*, 4>
      weights;  // wq, wk, wv and wr, which may be null: [K, heads * head_dim]
  int64_t heads, head_dim;
  double scale;
};

// Each may be null, if it is not wanted.
struct FieldAttentionGradients {
  void* x;
  std::array<void*, 4> weights;
};

void field_attention_forward(const FieldAttention& attention, void* out);

// Computes the forward again, a few samples at a time.
void field_attention_backward(const FieldAttention& attention, const void* grad_out,
                              const FieldAttentionGradients& gradients);

}  // namespace fastfm
