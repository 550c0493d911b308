#include "network.h"

#include <algorithm>

namespace fastfm {
namespace {

// For so few samples, dot products with a weight's rows cost less than to transpose it.
constexpr int64_t kMaxDottedBatch = 4;

template <class A>
Matrix<A> weight_of(const Layer& layer) {
  return {static_cast<const A*>(layer.weight), layer.outputs, layer.inputs};
}

template <class A>
void dot_with_rows(const Layer& layer, Matrix<A> input, A* out) {
  const A* const bias = static_cast<const A*>(layer.bias);
  for (int64_t s = 0; s < input.rows; ++s) {
    for (int64_t o = 0; o < layer.outputs; ++o) out[s * layer.outputs + o] = bias ? bias[o] : 0;
  }
  if (layer.outputs == 1) {
    add_row_dots(input, static_cast<const A*>(layer.weight), 0, out);
  } else {
    for (int64_t s = 0; s < input.rows; ++s) {
      add_row_dots(weight_of<A>(layer), input.data + s * input.columns, 0, out + s * layer.outputs);
    }
  }
  if (!layer.relu) return;
  for (int64_t i = 0; i < input.rows * layer.outputs; ++i) out[i] = out[i] < 0 ? 0 : out[i];
}

}  // namespace

int64_t activation_count(const Layers& layers) {
  int64_t count = 0;
  for (const Layer& layer : layers) count += layer.outputs;
  return count;
}

template <class A>
NetworkForward<A>::NetworkForward(const Layers& layers, int64_t batch) : layers_(layers) {
  for (const Layer& layer : layers) {
    const bool dotted = batch <= kMaxDottedBatch || layer.outputs == 1;
    transposed_.emplace_back(dotted ? 0 : layer.outputs * layer.inputs);
    if (!dotted) transpose(weight_of<A>(layer), {transposed_.back().data(), layer.outputs});
  }
}

template <class A>
const A* NetworkForward<A>::run(Matrix<A> input, A* activations) const {
  for (size_t l = 0; l < layers_.size(); ++l) {
    const Layer& layer = layers_[l];
    if (transposed_[l].empty()) {
      dot_with_rows(layer, input, activations);
    } else {
      multiply<A>(input, {transposed_[l].data(), layer.inputs, layer.outputs},
                  {activations, layer.outputs}, {static_cast<const A*>(layer.bias), 0, layer.relu});
    }
    input = {activations, input.rows, layer.outputs};
    activations += input.rows * layer.outputs;
  }
  return input.data;
}

template <class A>
NetworkBackward<A>::NetworkBackward(const Layers& layers, int64_t max_samples)
    : layers_(layers), ones_(max_samples, 1) {
  int64_t widest = 0;
  for (const Layer& layer : layers) {
    weight_shares_.emplace_back(layer.grad_weight ? layer.outputs * layer.inputs : 0);
    bias_shares_.emplace_back(layer.grad_bias ? layer.outputs : 0);
    widest = std::max(widest, layer.outputs);
  }
  for (AlignedVector<A>& grad : grads_) grad.resize(max_samples * widest);
}

template <class A>
void NetworkBackward<A>::run(Matrix<A> input, const A* activations, const A* grad, A* grad_input) {
  const int64_t samples = input.rows;
  const int top = layers_.size() - 1;
  const A* output = activations + samples * (activation_count(layers_) - layers_[top].outputs);
  if (layers_[top].relu) {
    A* const passed = grads_[top % 2].data();
    std::transform(grad, grad + samples * layers_[top].outputs, output, passed,
                   [](A upstream, A out) { return out <= 0 ? 0 : upstream; });
    grad = passed;
  }
  for (int l = top; l >= 0; --l) {
    const Layer& layer = layers_[l];
    const Matrix<A> grad_out{grad, samples, layer.outputs};
    const Matrix<A> in =
        l ? Matrix<A>{output -= samples * layer.inputs, samples, layer.inputs} : input;
    if (layer.grad_weight) {
      add_product(grad_out.transposed(), in, {weight_shares_[l].data(), layer.inputs});
    }
    if (layer.grad_bias) {
      add_product({ones_.data(), 1, 0, 1}, grad_out, {bias_shares_[l].data(), layer.outputs});
    }
    A* const below = l ? grads_[(l - 1) % 2].data() : grad_input;
    const A* const open = l && layers_[l - 1].relu ? in.data : nullptr;
    if (below) {
      multiply<A>(grad_out, weight_of<A>(layer), {below, layer.inputs}, {nullptr, 0, false, open});
    }
    grad = below;
  }
}

template <class A>
void NetworkBackward<A>::sum_shares(const Layers& layers, const Shares<A>& slices) {
  for (size_t l = 0; l < layers.size(); ++l) {
    const auto sum = [&](void* gradient, int64_t count, auto shares) {
      A* const total = static_cast<A*>(gradient);
      if (!total) return;
      std::fill_n(total, count, A(0));
      for (const auto& slice : slices) {
        const A* const share = ((*slice).*shares)[l].data();
        for (int64_t i = 0; i < count; ++i) total[i] += share[i];
      }
    };
    const Layer& layer = layers[l];
    sum(layer.grad_weight, layer.outputs * layer.inputs, &NetworkBackward::weight_shares_);
    sum(layer.grad_bias, layer.outputs, &NetworkBackward::bias_shares_);
  }
}

template class NetworkForward<float>;
template class NetworkForward<double>;
template class NetworkBackward<float>;
template class NetworkBackward<double>;

}  // namespace fastfm
