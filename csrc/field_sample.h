// One sample's rows in a field-aware table, and the arithmetic on their pairs of vectors.
#pragma once

#include "lookup.h"
#include "tile.h"

namespace fastfm {

// Padding becomes a row of zeros, so that no loop over pairs branches.
template <class T>
class FieldSample {
 public:
  using A = Acc<T>;

  explicit FieldSample(const Lookup& lookup)
      : fields(lookup.bags.size),
        dim(lookup.dim / fields),
        pairs(fields * (fields - 1) / 2),
        terms(lookup),
        rows(fields),
        next_rows(fields),
        values(fields),
        zeros_(lookup.bags.padding_row == kAbsent ? 0 : lookup.dim) {}

  // index_of(i) is field i's row in the table, and index_of(ahead + i) the next sample's.
  template <class Fn>
  FASTFM_INLINE void read(int64_t bag, int64_t ahead, const Fn& index_of) {
    for (int64_t i = 0; i < fields; ++i) {
      const int64_t index = index_of(i), next = index_of(ahead + i);
      rows[i] = index == kAbsent ? zeros_.data() : terms.row(index);
      values[i] = index == kAbsent ? 0 : terms.value(bag * fields + i);
      next_rows[i] = next == kAbsent ? rows[i] : terms.row(next);
      fetch(next_rows[i] + fields * dim -
            1);  // A row may end one line past its last vector's start.
    }
  }

  // The place of the pair (i, i + 1) among all pairs.
  int64_t first_pair(int64_t i) const { return i * (2 * fields - i - 1) / 2; }

  // One tile of row_i[j] * row_j[i]. Each use of this sample's memory fetches the same
  // place of the next one's, since fetches in a burst would stall the arithmetic.
  template <class Tile>
  FASTFM_INLINE auto product(const Tile& tile, int64_t i, int64_t j) const {
    tile.prefetch(next_rows[i] + j * dim);
    tile.prefetch(next_rows[j] + i * dim);
    return tile.load(rows[i] + j * dim) * tile.load(rows[j] + i * dim);
  }

  // out[j] = <row_i[j], row_j[i]> for each j > i. It may write a vector past the last.
  template <class Tile>
  FASTFM_INLINE void dots(int64_t i, A* out) const {
    constexpr int kLanes = Tile::kLanes;
    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      const auto folded = [&](int64_t j) FASTFM_INLINE { return tile.fold(product(tile, i, j)); };
      for (int64_t j = i + 1; j < fields; j += kLanes) {
        const auto sums = sum_each<A, kLanes>(j, fields, folded);
        store<kLanes>(out + j, column ? sums + load<kLanes>(out + j) : sums);
      }
    }
  }

  // Of all products. It takes one sum across lanes, where `dots` takes one for each pair.
  template <class Tile>
  FASTFM_INLINE A sum() const {
    A total = 0;
    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      typename Tile::Values sums{};
      for (int64_t i = 0; i + 1 < fields; ++i) {
        typename Tile::Values own{};
        for (int64_t j = i + 1; j < fields; ++j) own.add_product(product(tile, i, j), values[j]);
        sums.add_product(own, values[i]);
      }
      total += tile.sum(sums);
    }
    return total;
  }

  // target[j] += scales[j] * row_j[i], for each j but i.
  template <class Tile>
  FASTFM_INLINE void add_partners(int64_t i, const A* scales, A* target, const A* next) const {
    const T* const* const row = rows.data();
    const T* const next_row = next_rows[i];
    const int64_t width = dim;
    for (int64_t column = 0; column < width; column += Tile::kWidth) {
      const Tile tile(column, width);
      const auto add = [&](int64_t begin, int64_t end) FASTFM_INLINE {
        for (int64_t j = begin; j < end; ++j) {
          tile.prefetch(next_row + j * width);
          tile.prefetch(next + j * width);
          auto sum = tile.load(target + j * width);
          sum.add_product(tile.own_columns(tile.load(row[j] + i * width)), scales[j]);
          tile.store(target + j * width, sum);
        }
      };
      add(0, i);
      add(i + 1, fields);
    }
  }

  // out[j] = factor * value_j * the gradient of the product of i and j, for each j but i.
  FASTFM_INLINE void scales(const Lookup& lookup, const Upstream& grad, int64_t bag, int64_t i,
                            A factor, A* __restrict out) const {
    const T* const upstream = static_cast<const T*>(grad.out);
    if (lookup.pooling == Pooling::FieldSum) {
      const A scale = factor * load_one(upstream + bag);
      for (int64_t j = 0; j < fields; ++j) out[j] = scale * values[j];
      return;
    }
    for (int64_t j = 0, pair = bag * pairs + i - 1; j < i; pair += fields - 2 - j++) {
      out[j] = factor * load_one(upstream + pair) * values[j];
    }
    const T* const own = upstream + bag * pairs + first_pair(i);
    for (int64_t j = i + 1; j < fields; ++j) {
      out[j] = factor * load_one(own + (j - i - 1)) * values[j];
    }
  }

  FASTFM_INLINE static void fetch(const void* address) { __builtin_prefetch(address, 0, 2); }

  const int64_t fields, dim, pairs;
  const Terms<T> terms;
  std::vector<const T*> rows, next_rows;
  std::vector<A> values;

 private:
  const std::vector<T> zeros_;
};

// FFM's usual vectors are so short that a register holds kSide of them. A square of kSide by kSide
// pairs then takes a few whole registers and a transposition.
template <class T, int Dim>
class Squares {
  using A = Acc<T>;
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  using V = Vec<A, kLanes>;

 public:
  static constexpr int kSide = kLanes / Dim;

  static A sum(const FieldSample<T>& sample) {
    const T *const *rows = sample.rows.data(), *const *next = sample.next_rows.data();
    const A* const values = sample.values.data();
    V sums[kSide] = {};
    each<true>(sample, [&](int side, int64_t i, int64_t j, V partners, auto counted) FASTFM_INLINE {
      sample.fetch(next[i] + j * Dim);
      sample.fetch(next[j + side] + (i - side) * Dim);
      sums[side] += counted(load<kLanes>(rows[i] + j * Dim) * values[i] * partners);
    });
    for (int side = 1; side < kSide; ++side) sums[0] += sums[side];
    return sum_lanes<A, kLanes>(sums[0]);
  }

  // targets[i][j] += grad * value_i value_j row_j[i], for all i and j that differ.
  static void add_gradients(const FieldSample<T>& sample, A grad, A* const* targets,
                            A* const* next_targets) {
    const T* const* next = sample.next_rows.data();
    const A* const values = sample.values.data();
    each<false>(sample, [=](int, int64_t i, int64_t j, V partners, auto counted) FASTFM_INLINE {
      FieldSample<T>::fetch(next[i] + j * Dim);
      FieldSample<T>::fetch(next_targets[i] + j * Dim);
      A* const target = targets[i] + j * Dim;
      store<kLanes>(target, load<kLanes>(target) + counted(partners * (grad * values[i])));
    });
  }

 private:
  // Calls fn(side, i, j, partners, counted), where `partners` holds value_p row_p[i] for kSide
  // fields p from j. As with a Tile, a square that would pass the last field moves back, so
  // counted(x) clears the lanes that are no pair or have had their turn.
  template <bool Upper, class Fn>
  FASTFM_INLINE static void each(const FieldSample<T>& sample, const Fn& fn) {
    const T* const* rows = sample.rows.data();
    const A* const values = sample.values.data();
    const int64_t fields = sample.fields, last = fields - kSide;
    V place{};
    for (int l = 0; l < kLanes; ++l) place[l] = l / Dim;
    for (int64_t first_i = 0; first_i < fields; first_i += kSide) {
      for (int64_t first_j = Upper ? first_i : 0; first_j < fields; first_j += kSide) {
        const int64_t i = std::min(first_i, last), j = std::min(first_j, last);
        V square[kSide];
#pragma GCC unroll 8
        for (int s = 0; s < kSide; ++s)
          square[s] = load<kLanes>(rows[j + s] + i * Dim) * values[j + s];
        transpose_square<kLanes, Dim>(square);
        const bool whole = i == first_i && j == first_j && i != j;
#pragma GCC unroll 8
        for (int s = 0; s < kSide; ++s) {
          fn(s, i + s, j, square[s], [&](V x) FASTFM_INLINE {
            if (whole) return x;
            const A own = i + s - j, least = i + s < first_i ? kSide : first_j - j;
            return (place >= least) & (Upper ? place > own : place != own) ? x : V{};
          });
        }
      }
    }
  }
};

// Calls fn(Squares<T, K>{}) and returns true, if the sample suits.
template <class T, int Dim = 2, class Fn>
FASTFM_INLINE inline bool with_squares(const FieldSample<T>& sample, const Fn& fn) {
  if constexpr (Dim * sizeof(Acc<T>) < kVectorBytes) {
    if (sample.dim != Dim) return with_squares<T, 2 * Dim>(sample, fn);
    if (sample.fields < Squares<T, Dim>::kSide) return false;
    fn(Squares<T, Dim>{});
    return true;
  }
  return false;
}

}  // namespace fastfm
