#include "gate.h"

#include <algorithm>
#include <functional>
#include <memory>

#include "gate_passes.h"

namespace fastfm {
namespace {

// A block should stay in the first cache between passes. The excitation's matrix products want
// four samples or more, which is worth a trip to the second.
int64_t samples_per_block(int64_t sample_bytes, bool excited) {
  const auto fitting = [=](int64_t kilobytes) {
    return std::clamp<int64_t>((kilobytes << 10) / std::max<int64_t>(1, sample_bytes), 1, 64);
  };
  if (!excited) return fitting(10);
  return std::max(fitting(24) / 4 * 4, std::min<int64_t>(4, fitting(128)));
}

template <class A, class T>
void add_to(A* target, const T* source, int64_t count) {
  for (int64_t i = 0; i < count; ++i) target[i] += load_one(source + i);
}

template <class T>
void round_to(T* target, const Acc<T>* source, int64_t count) {
  for (int64_t i = 0; i < count; ++i) store_one(target + i, source[i]);
}

// Element `at` of a tensor that may be absent.
template <class T, class Void>
T* element(Void* tensor, int64_t at) {
  return tensor ? static_cast<T*>(tensor) + at : nullptr;
}

// Takes a slice of the batch block by block, on one thread.
template <class T>
class Slice {
  using A = Acc<T>;

 public:
  Slice(const Gate& gate, const NetworkForward<A>& excitation, int64_t begin, int64_t end)
      : gate_(gate),
        fields_(gate.x.count),
        sample_size_(fields_ * gate.x.dim),
        begin_(begin),
        end_(end),
        block_(std::min(end - begin, samples_per_block(sample_size_ * sizeof(T), excited()))),
        excitation_(excitation),
        activations_(block_ * activation_count(gate.excitation)),
        per_sample_(block_),
        means_(per_field()),
        shifts_(per_field()),
        biased_(per_field()) {
    with_tile<A>(gate.x.dim, [&](auto tag) {
      using Passes = TiledGatePasses<T, typename decltype(tag)::type>;
      passes_ = std::make_unique<Passes>(fields_, gate.x.dim);
    });
  }

  void forward(T* out, T* gate_out) {
    for (int64_t b = begin_; b < end_; b += block_) {
      const Rows<T> x = start_block(b, 1, nullptr, gate_.pooled ? nullptr : out);
      const Matrix<A> gate = gate_of(b, x);
      const int64_t at = b * fields_;
      if (gate_out) round_to(gate_out + at, gate.data, x.samples * fields_);
      if (gate_.pooled) {
        passes_->gated_sum(x, gate.data, per_sample_.data());
        if (gate_.first)
          add_row_dots(gate, element<const A>(gate_.first, at), fields_, per_sample_.data());
        round_to(out + b, per_sample_.data(), x.samples);
      } else {
        passes_->reweight(x, gate.data, nullptr, out + b * sample_size_);
      }
    }
  }

  void pooled_backward(const T* grad_out, const T* grad_gate_out, const GateGradients& target,
                       NetworkBackward<A>& share) {
    AlignedVector<A> others(block_ * sample_size_);
    std::vector<A> dots = per_field(), gate_scratch = per_field(), first_scratch = per_field();
    for (int64_t b = begin_; b < end_; b += block_) {
      const Rows<T> x = start_block(b, 2, nullptr, target.x);
      const Matrix<A> gate = gate_of(b, x);
      const int64_t at = b * fields_, count = x.samples * fields_;
      A* const grad_gate = target.bias ? element<A>(target.bias, at) : gate_scratch.data();
      A* const grad_first = target.first ? element<A>(target.first, at) : first_scratch.data();
      for (int64_t s = 0; s < x.samples; ++s) per_sample_[s] = load_one(grad_out + b + s);

      passes_->sum_others(x, gate.data, others.data(), dots.data());
      if (gate_.first) add_to(dots.data(), element<const A>(gate_.first, at), count);
      scale_rows({dots.data(), x.samples, fields_}, per_sample_.data(), grad_gate);
      scale_rows(gate, per_sample_.data(), grad_first);
      if (grad_gate_out) add_to(grad_gate, grad_gate_out + at, count);
      const A* shifts = excited() ? excitation_backward(share, x.samples, grad_gate) : nullptr;
      if (target.x) {
        passes_->reweight_wide(dense(others.data(), x.samples), grad_first, shifts,
                               element<T>(target.x, b * sample_size_));
      }
    }
  }

  void reweight_backward(const T* grad_out, const GateGradients& target,
                         NetworkBackward<A>& share) {
    std::vector<A> grad_gate = per_field();
    for (int64_t b = begin_; b < end_; b += block_) {
      const Rows<T> x = start_block(b, 2, grad_out, target.x);
      const Matrix<A> gate = gate_of(b, x);
      const T* const upstream = grad_out + b * sample_size_;
      passes_->dot(x, upstream, grad_gate.data());
      const A* shifts = excitation_backward(share, x.samples, grad_gate.data());
      if (target.x) {
        passes_->reweight(dense(upstream, x.samples), gate.data, shifts,
                          element<T>(target.x, b * sample_size_));
      }
    }
  }

  int64_t block() const { return block_; }

 private:
  bool excited() const { return !gate_.excitation.empty(); }

  std::vector<A> per_field() const {
    return std::vector<A>(block_ * fields_ + GatePasses<T>::kSlack);
  }

  template <class U>
  Rows<U> dense(const U* data, int64_t samples) const {
    return {data, samples, sample_size_, gate_.x.dim};
  }

  // The block of x from sample b. Its squeeze, and `passes` more, will fetch the inputs' next block
  // and this block of `out`. `upstream` and `out` are [B, F, K] or null.
  Rows<T> start_block(int64_t b, int passes, const T* upstream, const void* out) {
    const Fields& x = gate_.x;
    const T* const data = static_cast<const T*>(x.data);
    const int64_t next = std::min(b + block_, end_), last = std::min(next + block_, end_);
    Lookahead& lookahead = passes_->lookahead;
    lookahead.plan(block_ * (passes + excited()));
    if (x.sample_stride == sample_size_) lookahead.add(data, next, last, sample_size_);
    lookahead.add(upstream, next, last, sample_size_);
    lookahead.add(static_cast<const T*>(out), b, next, sample_size_);
    lookahead.add(static_cast<const A*>(gate_.bias), next, last, fields_);
    lookahead.add(static_cast<const A*>(gate_.first), next, last, fields_);
    return {data + b * x.sample_stride, next - b, x.sample_stride, x.field_stride};
  }

  Matrix<A> gate_of(int64_t b, Rows<T> x) {
    const A* const bias = element<const A>(gate_.bias, b * fields_);
    if (!excited()) return {bias, x.samples, fields_};
    passes_->squeeze(x, means_.data());
    const A* const gate = excitation_.run({means_.data(), x.samples, fields_}, activations_.data());
    if (!bias) return {gate, x.samples, fields_};
    std::transform(bias, bias + x.samples * fields_, gate, biased_.data(), std::plus<A>());
    return {biased_.data(), x.samples, fields_};
  }

  // The gradient that reaches each element of a field through the field's mean.
  const A* excitation_backward(NetworkBackward<A>& share, int64_t samples, const A* grad_gate) {
    share.run({means_.data(), samples, fields_}, activations_.data(), grad_gate, shifts_.data());
    const A scale = A(1) / gate_.x.dim;
    for (A& shift : shifts_) shift *= scale;
    return shifts_.data();
  }

  const Gate& gate_;
  const int64_t fields_, sample_size_, begin_, end_, block_;
  std::unique_ptr<GatePasses<T>> passes_;
  const NetworkForward<A>& excitation_;
  AlignedVector<A> activations_;
  std::vector<A> per_sample_, means_, shifts_, biased_;
};

}  // namespace

void gate_forward(const Gate& gate, void* out, void* gate_out) {
  const Fields& x = gate.x;
  with_dtype(x.dtype, [&](auto element) {
    using T = decltype(element);
    const NetworkForward<Acc<T>> excitation(gate.excitation, x.batch);
    if (!gate.pooled) prefer_huge_pages(out, x.batch * x.count * x.dim * sizeof(T));
    parallel_for(x.batch, x.per_task(), [&](int64_t begin, int64_t end) {
      Slice<T>(gate, excitation, begin, end)
          .forward(static_cast<T*>(out), static_cast<T*>(gate_out));
    });
  });
}

void gate_backward(const Gate& gate, const void* grad_out, const void* grad_gate_out,
                   const GateGradients& gradients) {
  const Fields& x = gate.x;
  with_dtype(x.dtype, [&](auto element) {
    using T = decltype(element);
    const NetworkForward<Acc<T>> excitation(gate.excitation, x.batch);
    if (gradients.x) prefer_huge_pages(gradients.x, x.batch * x.count * x.dim * sizeof(T));
    const int64_t grain = x.per_task();
    Shares<Acc<T>> shares(ceil_div(x.batch, grain));
    parallel_for(x.batch, grain, [&](int64_t begin, int64_t end) {
      Slice<T> slice(gate, excitation, begin, end);
      auto& share = shares[begin / grain].emplace(gate.excitation, slice.block());
      const T* const upstream = static_cast<const T*>(grad_out);
      if (gate.pooled) {
        slice.pooled_backward(upstream, static_cast<const T*>(grad_gate_out), gradients, share);
      } else {
        slice.reweight_backward(upstream, gradients, share);
      }
    });
    NetworkBackward<Acc<T>>::sum_shares(gate.excitation, shares);
  });
}

}  // namespace fastfm
