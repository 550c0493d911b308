#include "perceptron.h"

#include <algorithm>

#include "threads.h"

namespace fastfm {
namespace {

constexpr int64_t kBlock = 48;  // a multiple of the rows that a matrix product takes at once
constexpr int64_t kSlicesPerThread = 3;

// Whole blocks, so that both passes agree on the layout of what is saved.
int64_t slice_size(int64_t batch) {
  return kBlock * std::max<int64_t>(1, ceil_div(batch, kBlock * kSlicesPerThread * thread_count()));
}

template <class A>
Matrix<A> input_block(const Perceptron& p, int64_t first, int64_t end) {
  const int64_t inputs = p.layers.front().inputs;
  return {static_cast<const A*>(p.x) + first * inputs, std::min(kBlock, end - first), inputs};
}

}  // namespace

void perceptron_forward(const Perceptron& p, void* out) {
  with_wide_dtype(p.dtype, [&](auto element) {
    using A = decltype(element);
    const NetworkForward<A> network(p.layers, p.batch);
    const int64_t width = activation_count(p.layers), outputs = p.layers.back().outputs;
    A* const saved = static_cast<A*>(p.saved);
    if (saved) prefer_huge_pages(saved, p.batch * width * sizeof(A));
    parallel_for(p.batch, slice_size(p.batch), [&](int64_t begin, int64_t end) {
      AlignedVector<A> scratch(saved ? 0 : std::min(kBlock, end - begin) * width);
      for (int64_t b = begin; b < end; b += kBlock) {
        const Matrix<A> x = input_block<A>(p, b, end);
        const A* const last = network.run(x, saved ? saved + b * width : scratch.data());
        std::copy_n(last, x.rows * outputs, static_cast<A*>(out) + b * outputs);
      }
    });
  });
}

void perceptron_backward(const Perceptron& p, const void* grad_out, void* grad_x) {
  with_wide_dtype(p.dtype, [&](auto element) {
    using A = decltype(element);
    const int64_t width = activation_count(p.layers), outputs = p.layers.back().outputs;
    const int64_t grain = slice_size(p.batch);
    Shares<A> shares(ceil_div(p.batch, grain));
    parallel_for(p.batch, grain, [&](int64_t begin, int64_t end) {
      auto& network = shares[begin / grain].emplace(p.layers, std::min(kBlock, end - begin));
      for (int64_t b = begin; b < end; b += kBlock) {
        const Matrix<A> x = input_block<A>(p, b, end);
        network.run(x, static_cast<const A*>(p.saved) + b * width,
                    static_cast<const A*>(grad_out) + b * outputs,
                    grad_x ? static_cast<A*>(grad_x) + b * x.columns : nullptr);
      }
    });
    NetworkBackward<A>::sum_shares(p.layers, shares);
  });
}

}  // namespace fastfm
