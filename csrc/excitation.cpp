#include "excitation.h"

#include <algorithm>
#include <array>

namespace fastfm {
namespace {

constexpr int kReluLayers = 2;

std::array<void*, 3> by_layer(const SeGradients& gradients) {
  return {gradients.w1, gradients.w2, gradients.project};
}

}  // namespace

template <class A>
SeLayers<A>::SeLayers(const SeWeights& se, int64_t fields, int64_t dim) : mean_scale(A(1) / dim) {
  if (!se.hidden) return;
  weights = {{static_cast<const A*>(se.w1), se.hidden, fields},
             {static_cast<const A*>(se.w2), fields, se.hidden}};
  if (se.project) weights.push_back({static_cast<const A*>(se.project), fields, fields});
  for (const Matrix<A>& weight : weights) {
    transpose(weight, transposed.emplace_back(weight.rows * weight.columns).data());
  }
  // The first layer gets sums rather than means.
  for (A& weight : transposed[0]) weight *= mean_scale;
}

template <class A>
void SeLayers<A>::zero(const SeGradients& gradients) const {
  for (size_t layer = 0; layer < weights.size(); ++layer) {
    A* gradient = static_cast<A*>(by_layer(gradients)[layer]);
    if (gradient) std::fill_n(gradient, transposed[layer].size(), A(0));
  }
}

template <class A>
Excitation<A>::Excitation(const SeLayers<A>& layers, int64_t max_samples) : layers_(layers) {
  for (size_t layer = 0; layer < layers.weights.size(); ++layer) {
    outputs_[layer].resize(max_samples * layers.weights[layer].rows);
    grad_outputs_[layer].resize(outputs_[layer].size());
    grad_inputs_[layer].resize(max_samples * layers.weights[layer].columns);
  }
}

template <class A>
Matrix<A> Excitation<A>::input_of(int layer) const {
  if (layer == 0) return sums_;
  return {outputs_[layer - 1].data(), sums_.rows, layers_.weights[layer].columns};
}

template <class A>
const A* Excitation<A>::forward(Matrix<A> sums) {
  sums_ = sums;
  A* out = nullptr;
  for (int layer = 0; layer < int(layers_.weights.size()); ++layer) {
    const Matrix<A> weight = layers_.weights[layer];
    out = outputs_[layer].data();
    const Matrix<A> right{layers_.transposed[layer].data(), weight.columns, weight.rows};
    (layer < kReluLayers ? multiply_relu<A> : multiply<A>)(input_of(layer), right, out);
  }
  return out;
}

template <class A>
const A* Excitation<A>::backward(const A* grad, const SeGradients& wanted) {
  const int64_t samples = sums_.rows;
  for (int layer = int(layers_.weights.size()) - 1; layer >= 0; --layer) {
    const Matrix<A> weight = layers_.weights[layer];
    if (layer < kReluLayers) {
      const A* out = outputs_[layer].data();
      A* masked = grad_outputs_[layer].data();
      const A scale = layer == 0 ? layers_.mean_scale : 1;
      for (int64_t i = 0; i < samples * weight.rows; ++i) {
        const A passed = grad[i];
        masked[i] = (out[i] <= 0 ? 0 : passed) * scale;
      }
      grad = masked;
    }
    const Matrix<A> grad_out{grad, samples, weight.rows};
    if (by_layer(wanted)[layer]) {
      grad_weights_[layer].resize(weight.rows * weight.columns);
      add_transposed_product(grad_out, input_of(layer), grad_weights_[layer].data());
    }
    multiply(grad_out, weight, grad_inputs_[layer].data());
    grad = grad_inputs_[layer].data();
  }
  return grad;
}

template <class A>
void Excitation<A>::add_gradients_to(const SeGradients& target) const {
  for (int layer = 0; layer < 3; ++layer) {
    A* total = static_cast<A*>(by_layer(target)[layer]);
    for (const A share : grad_weights_[layer]) *total++ += share;
  }
}

template struct SeLayers<float>;
template struct SeLayers<double>;
template class Excitation<float>;
template class Excitation<double>;

}  // namespace fastfm
