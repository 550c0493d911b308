// The loops of gate.cpp over rows of K, each for a block of samples that stays in the cache.
// Numbers that belong to fields, such as the gate, are [samples, F] without gaps.
#pragma once

#include "fields.h"
#include "lookahead.h"
#include "pair_sum.h"
#include "tile.h"

namespace fastfm {

// A block [samples, F, K].
template <class T>
struct Rows {
  const T* data;
  int64_t samples, sample_stride, field_stride;
};

// An interface, so that only these loops are compiled once for each tile.
template <class T>
class GatePasses {
 public:
  using A = Acc<T>;
  // The means and dots below are written in whole vectors, and need this much room past their end.
  static constexpr int64_t kSlack = kVectorBytes / sizeof(A);

  virtual ~GatePasses() = default;

  // means = the mean of x over K.
  virtual void squeeze(Rows<T> x, A* means) = 0;
  // out [samples] = the sum over i < j of <gate_i x_i, gate_j x_j>.
  virtual void gated_sum(Rows<T> x, const A* gate, A* out) = 0;
  // out = gate * x + shift. The shift may be null.
  virtual void reweight(Rows<T> x, const A* gate, const A* shift, T* out) = 0;
  virtual void reweight_wide(Rows<A> x, const A* gate, const A* shift, T* out) = 0;
  // dots = <x_i, other_i>, where `other` is [samples, F, K] without gaps.
  virtual void dot(Rows<T> x, const T* other, A* dots) = 0;
  // others_i = the sum of gate_j x_j over all j but i, and dots = <x_i, others_i>.
  virtual void sum_others(Rows<T> x, const A* gate, A* others, A* dots) = 0;

  // Each pass takes a step for each sample.
  Lookahead lookahead;
};

template <class T, class Tile>
class TiledGatePasses final : public GatePasses<T> {
  using A = Acc<T>;
  using Values = typename Tile::Values;

 public:
  TiledGatePasses(int64_t fields, int64_t dim) : fields_(fields), dim_(dim) {}

  void squeeze(Rows<T> x, A* means) override {
    const A scale = A(1) / dim_;
    for_each_run(x, [=](const auto& run) FASTFM_INLINE {
      run.sum_over_columns(means, [&](int64_t f) FASTFM_INLINE { return run.field(f); }, scale);
    });
  }

  void gated_sum(Rows<T> x, const A* gate, A* out) override {
    for_each_run(x, [=](const auto& run) FASTFM_INLINE {
      PairSum<Values> sums;
#pragma GCC unroll 4
      for (int64_t f = 0; f < run.fields; ++f) sums.add(run.field(f) * gate[run.index(f)]);
      out[run.sample] = (run.column ? out[run.sample] : 0) + run.tile.sum(sums.pairs);
    });
  }

  void reweight(Rows<T> x, const A* gate, const A* shift, T* out) override {
    reweight_any(x, gate, shift, out);
  }

  void reweight_wide(Rows<A> x, const A* gate, const A* shift, T* out) override {
    reweight_any(x, gate, shift, out);
  }

  void dot(Rows<T> x, const T* other, A* dots) override {
    for_each_run(x, [=](const auto& run) FASTFM_INLINE {
      run.sum_over_columns(dots, [&](int64_t f) FASTFM_INLINE {
        return run.field(f) * run.tile.load(run.row(other, f));
      });
    });
  }

  // The sum before a field plus the sum after it: nothing is taken away, so nothing cancels.
  void sum_others(Rows<T> x, const A* gate, A* others, A* dots) override {
    for_each_run(x, [=](const auto& run) FASTFM_INLINE {
      Values before{}, after{};
#pragma GCC unroll 4
      for (int64_t f = run.fields - 1; f >= 0; --f) {
        run.tile.store(run.row(others, f), after);
        after = after + run.field(f) * gate[run.index(f)];
      }
      run.sum_over_columns(dots, [&](int64_t f) FASTFM_INLINE {
        const Values field = run.field(f), rest = before + run.tile.load(run.row(others, f));
        before = before + field * gate[run.index(f)];
        run.tile.store(run.row(others, f), rest);
        return field * rest;
      });
    });
  }

 private:
  // One tile of every field of one sample.
  template <class U>
  struct Run {
    Tile tile;
    const U* x;
    int64_t sample, column, fields, dim, field_stride;

    FASTFM_INLINE Values field(int64_t f) const { return tile.load(x + f * field_stride); }
    FASTFM_INLINE int64_t index(int64_t f) const { return sample * fields + f; }

    template <class E>
    FASTFM_INLINE E* row(E* block, int64_t f) const {
      return block + index(f) * dim;
    }

    // Calls values(f) for each field in turn, and writes scale times its sum over K to out.
    template <class Fn>
    FASTFM_INLINE void sum_over_columns(A* out, Fn values, A scale = 1) const {
      constexpr int kLanes = Tile::kLanes;
      for (int64_t first = 0; first < fields; first += kLanes) {
        asm("" : "+r"(first));  // Or GCC keeps, and spills, a running address for each lane.
        auto sums = sum_each<A, kLanes>(
            first, fields, [&](int64_t f) FASTFM_INLINE { return tile.fold(values(f)); });
        if (column) sums += load<kLanes>(out + index(first));
        store<kLanes>(out + index(first), column + Tile::kWidth < dim ? sums : sums * scale);
      }
    }
  };

  template <class U, class Fn>
  FASTFM_INLINE void for_each_run(Rows<U> x, Fn fn) {
    const int64_t fields = fields_, dim = dim_;
    for (int64_t sample = 0; sample < x.samples; ++sample) {
      this->lookahead.step();
      const U* data = x.data + sample * x.sample_stride;
      for (int64_t column = 0; column < dim; column += Tile::kWidth) {
        fn(Run<U>{Tile(column, dim), data, sample, column, fields, dim, x.field_stride});
      }
    }
  }

  template <class U>
  void reweight_any(Rows<U> x, const A* gate, const A* shift, T* out) {
    for_each_run(x, [=](const auto& run) FASTFM_INLINE {
#pragma GCC unroll 2
      for (int64_t f = 0; f < run.fields; ++f) {
        const Values gated = run.field(f) * gate[run.index(f)];
        run.tile.store(run.row(out, f), shift ? gated + shift[run.index(f)] : gated);
      }
    });
  }

  const int64_t fields_, dim_;
};

}  // namespace fastfm
