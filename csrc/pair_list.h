// The pairs of fields in a block of samples, and the passes that visit both fields of each. They
// take x as a Scratch of rows(): each sample's fields in turn, then a row of zeros.
#pragma once

#include "scratch.h"

namespace fastfm {

inline int64_t pair_count(const Fields& x) { return x.count * (x.count - 1) / 2; }

// A block is one sample, whose pairs are padded with the row of zeros. Where they would leave most
// of a chunk empty, it is kChunk samples, and a chunk holds the same pair of each.
template <class A>
class PairList {
 public:
  // The most that one tile holds.
  static constexpr int64_t kChunk = kMaxVectors * kVectorBytes / sizeof(A);

  explicit PairList(const Fields& x) : dim_(x.dim) {
    const int64_t fields = x.count, count = pair_count(x), stride = Scratch<A>::stride_for(x.dim);
    samples_ = count < kChunk / 2 && x.batch >= kChunk ? kChunk : 1;
    rows_ = samples_ * fields + 1;
    pairs_.reserve(padded<A>(count * samples_));
    // Each field with the next, then each with the one after that, around a circle. Pairs in a row
    // thus add to different fields, and need not wait for one another.
    for (int64_t n = 0, i = 0, distance = 1; n < count; ++n) {
      const int64_t j = i + distance - (i + distance < fields ? 0 : fields);
      for (int64_t s = 0; s < samples_; ++s)
        pairs_.push_back({(s * fields + i) * stride, (s * fields + j) * stride});
      if (++i == fields) i = 0, ++distance;
    }
    pairs_.resize(padded<A>(pairs_.size()), {(rows_ - 1) * stride, (rows_ - 1) * stride});
  }

  int64_t samples() const { return samples_; }
  int64_t rows() const { return rows_; }
  int64_t size() const { return pairs_.size(); }
  int64_t chunk_size(int64_t start) const { return std::min(kChunk, size() - start); }

  // x_i * x_j for the chunk from pair `start`, in whole vectors.
  Matrix<A> multiply(const Scratch<A>& x, int64_t start, Scratch<A>& products) const {
    const int64_t count = chunk_size(start);
    const Pair* const pairs = &pairs_[start];
    for_each_tile<A>(padded<A>(dim_), [=, x = x.all().data, out = products.at()](auto tile) {
#pragma GCC unroll 4
      for (int64_t n = 0; n < count; ++n)
        tile.store(out.row(n), tile.load(x + pairs[n].i) * tile.load(x + pairs[n].j));
    });
    return whole_vectors(products.rows(0, count));
  }

  // Each sample's sum of weights[n] x_i x_j.
  void pool(const Scratch<A>& x, const A* weights, Scratch<A>& pooled) const {
    const int64_t count = size(), step = samples_;
    const Pair* const pairs = pairs_.data();
    for_each_tile<A>(padded<A>(dim_), [=, x = x.all().data, out = pooled.at()](auto tile) {
      const auto add = [&](int64_t n, auto& sum) FASTFM_INLINE {
        sum.add_product(tile.load(x + pairs[n].i) * tile.load(x + pairs[n].j), weights[n]);
      };
      for (int64_t s = 0; s < step; ++s) {
        // Several sums, so that none waits for its last term.
        typename decltype(tile)::Values sums[4] = {};
        int64_t n = s;
        for (; n + 3 * step < count; n += 4 * step) {
#pragma GCC unroll 4
          for (int k = 0; k < 4; ++k) add(n + k * step, sums[k]);
        }
        for (; n < count; n += step) add(n, sums[0]);
        tile.store(out.row(s), (sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
    });
  }

  // Passes on the gradient of a chunk's products, which is through_scores + weights * upstream.
  void add_to_fields(const Scratch<A>& x, int64_t start, const Scratch<A>& through_scores,
                     const A* weights, const Scratch<A>& upstream, Scratch<A>& grad_x) const {
    const int64_t count = chunk_size(start);
    const Pair* const pairs = &pairs_[start];
    const Matrix<A> indirect = through_scores.all(), direct = upstream.all();
    for_each_tile<A>(padded<A>(dim_), [=, x = x.all().data, out = grad_x.row(0)](auto tile) {
      for (int64_t n = 0; n < count; ++n) {
        auto grad = tile.load(indirect.row(n));
        grad.add_product(tile.load(direct.row(n)), weights[start + n]);
        const auto [i, j] = pairs[n];
        auto to_i = tile.load(out + i), to_j = tile.load(out + j);
        to_i.add_product(grad, tile.load(x + j));
        to_j.add_product(grad, tile.load(x + i));
        tile.store(out + i, to_i);
        tile.store(out + j, to_j);
      }
    });
  }

 private:
  // Where the two fields' rows start.
  struct Pair {
    int64_t i, j;
  };

  int64_t dim_, samples_, rows_;
  std::vector<Pair> pairs_;
};

}  // namespace fastfm
