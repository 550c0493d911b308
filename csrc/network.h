// A few small linear layers, run on a block of samples that stays in the cache: the excitation, or
// a model's MLP. A is float or double.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "memory.h"

namespace fastfm {

// weight is [outputs, inputs]. The bias may be null, and so may a gradient that is not wanted.
struct Layer {
  const void *weight, *bias;
  int64_t outputs, inputs;
  bool relu;
  void *grad_weight, *grad_bias;
};

using Layers = std::vector<Layer>;

// The outputs of all layers, for one sample.
int64_t activation_count(const Layers& layers);

// All threads share one.
template <class A>
class NetworkForward {
 public:
  NetworkForward(const Layers& layers, int64_t batch);

  // Writes each layer's output [samples, outputs] after the last one's, and returns the last.
  const A* run(Matrix<A> input, A* activations) const;

 private:
  const Layers& layers_;
  std::vector<AlignedVector<A>> transposed_;  // empty where it would not pay
};

template <class A>
class NetworkBackward;

template <class A>
using Shares = std::vector<std::optional<NetworkBackward<A>>>;

// Each slice of a batch has one, which sums its share of the layers' gradients.
template <class A>
class NetworkBackward {
 public:
  NetworkBackward(const Layers& layers, int64_t max_samples);

  // From the gradient of the last layer's output to that of the input, which may be null.
  void run(Matrix<A> input, const A* activations, const A* grad, A* grad_input);

  // Fills the layers' gradients. In order, so that the bits do not depend on the threads' timing.
  static void sum_shares(const Layers& layers, const Shares<A>& slices);

 private:
  const Layers& layers_;
  AlignedVector<A> ones_, grads_[2];
  std::vector<AlignedVector<A>> weight_shares_, bias_shares_;
};

}  // namespace fastfm
