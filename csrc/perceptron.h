// A narrow MLP, from its input to its last layer in one pass over the batch.
#pragma once

#include "dtype.h"
#include "network.h"

namespace fastfm {

struct Perceptron {
  DType dtype;    // float32 or float64
  const void* x;  // [B, inputs]
  int64_t batch;
  Layers layers;
  void* saved;  // [B * activation_count], in blocks of samples; null if there will be no backward
};

void perceptron_forward(const Perceptron& perceptron, void* out);

// Also fills the layers' gradients. grad_x may be null.
void perceptron_backward(const Perceptron& perceptron, const void* grad_out, void* grad_x);

}  // namespace fastfm
