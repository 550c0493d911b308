// The small network of squeeze and excitation, on a block of samples at a time:
// relu(relu(mean @ w1.T) @ w2.T) @ project.T. A is float or double.
#pragma once

#include <vector>

#include "matrix.h"

namespace fastfm {

// w1 is [R, F], w2 is [F, R], and project is [F, F] or null. Without excitation, R is 0.
struct SeWeights {
  const void *w1, *w2, *project;
  int64_t hidden;
};

// Each may be null, if it is not wanted.
struct SeGradients {
  void *w1, *w2, *project;
};

// The layers' weights, which all threads share.
template <class A>
struct SeLayers {
  SeLayers(const SeWeights& weights, int64_t fields, int64_t dim);

  void zero(const SeGradients& gradients) const;

  std::vector<Matrix<A>> weights;  // each [outputs, inputs]
  std::vector<std::vector<A>> transposed;
  A mean_scale;
};

// One thread's activations, and its share of the weights' gradients.
template <class A>
class Excitation {
 public:
  Excitation(const SeLayers<A>& layers, int64_t max_samples);

  // From each field's sum over K, [samples, F], to the gate.
  const A* forward(Matrix<A> sums);

  // From the gradient of the last forward's gate to that of its sums.
  const A* backward(const A* grad_gate, const SeGradients& wanted);

  // Adds what all backward calls so far found.
  void add_gradients_to(const SeGradients& target) const;

 private:
  Matrix<A> input_of(int layer) const;

  const SeLayers<A>& layers_;
  Matrix<A> sums_{};
  std::vector<A> outputs_[3], grad_outputs_[3], grad_inputs_[3], grad_weights_[3];
};

}  // namespace fastfm
