// A row of K columns is walked in tiles that fit in registers. Kernels do arithmetic on a tile's
// Pack as if it were one number, so each is one loop for every K, dtype and instruction set.
#pragma once

#include <algorithm>

#include "memory.h"
#include "simd.h"

namespace fastfm {

template <class A, int Lanes, int Count>
struct Pack {
  // Compilers keep a vector of one lane in memory, but a plain number in a register.
  std::conditional_t<Lanes == 1, A, Vec<A, Lanes>> part[Count];

  FASTFM_INLINE friend Pack operator+(Pack a, const Pack& b) {
    for (int c = 0; c < Count; ++c) a.part[c] += b.part[c];
    return a;
  }
  FASTFM_INLINE friend Pack operator-(Pack a, const Pack& b) {
    for (int c = 0; c < Count; ++c) a.part[c] -= b.part[c];
    return a;
  }
  FASTFM_INLINE friend Pack operator*(Pack a, const Pack& b) {
    for (int c = 0; c < Count; ++c) a.part[c] *= b.part[c];
    return a;
  }
  FASTFM_INLINE friend Pack operator/(Pack a, const Pack& b) {
    for (int c = 0; c < Count; ++c) a.part[c] /= b.part[c];
    return a;
  }
  FASTFM_INLINE friend Pack operator*(Pack a, A scale) {
    for (int c = 0; c < Count; ++c) a.part[c] *= scale;
    return a;
  }
  FASTFM_INLINE friend Pack operator+(Pack a, A shift) {
    for (int c = 0; c < Count; ++c) a.part[c] += shift;
    return a;
  }

  FASTFM_INLINE Pack sqrt() const {
    Pack result;
    for (int c = 0; c < Count; ++c) result.part[c] = square_root(part[c]);
    return result;
  }

  // 0 wherever `gate` is 0 or less.
  FASTFM_INLINE Pack where_open(const Pack& gate) const {
    Pack result{};
    if constexpr (Lanes == 1) {
      // A choice between plain numbers would be a branch.
      using Short = Vec<A, 16 / sizeof(A)>;
      result.part[0] = (Short{gate.part[0]} <= 0 ? Short{} : Short{part[0]})[0];
    } else {
      for (int c = 0; c < Count; ++c) result.part[c] = gate.part[c] <= 0 ? result.part[c] : part[c];
    }
    return result;
  }

  // NaN stays NaN.
  FASTFM_INLINE Pack at_least(Pack floor) const {
    for (int c = 0; c < Count; ++c)
      floor.part[c] = floor.part[c] > part[c] ? floor.part[c] : part[c];
    return floor;
  }
  FASTFM_INLINE Pack relu() const { return at_least({}); }

  FASTFM_INLINE void add_product(const Pack& x, const Pack& y) {
    for (int c = 0; c < Count; ++c) part[c] = multiply_add(x.part[c], y.part[c], part[c]);
  }
  FASTFM_INLINE void add_product(const Pack& x, A scale) {
    // Taking 0 away spreads the number over a vector, at no cost.
    const auto scales = scale - Pack{}.part[0];
    for (int c = 0; c < Count; ++c) part[c] = multiply_add(x.part[c], scales, part[c]);
  }
};

// Count vectors of Lanes columns. A vector that would pass the row's end moves back to end with
// it: a few columns are computed twice, and nothing needs a mask. A kernel that adds to memory
// must therefore add only its own_columns.
template <class A, int Lanes, int Count>
class Tile {
 public:
  using Values = Pack<A, Lanes, Count>;
  static constexpr int kLanes = Lanes, kVectors = Count;
  static constexpr int64_t kWidth = Lanes * Count;

  FASTFM_INLINE Tile(int64_t start, int64_t dim) : start_(start) {
    for (int c = 0; c < Count; ++c) column_[c] = std::min(start + c * Lanes, dim - Lanes);
  }

  template <class T>
  FASTFM_INLINE Values load(const T* row) const {
    Values x;
    for (int c = 0; c < Count; ++c) {
      if constexpr (Lanes == 1) {
        x.part[c] = load_one(row + column_[c]);
      } else {
        x.part[c] = fastfm::load<Lanes>(row + column_[c]);
      }
    }
    return x;
  }

  template <class T>
  FASTFM_INLINE void store(T* row, const Values& x) const {
    for (int c = 0; c < Count; ++c) {
      if constexpr (Lanes == 1) {
        store_one(row + column_[c], x.part[c]);
      } else {
        fastfm::store<Lanes>(row + column_[c], x.part[c]);
      }
    }
  }

  template <class T>
  FASTFM_INLINE void prefetch(const T* row) const {
    constexpr int kVectorsPerLine = kCacheLine / (Lanes * sizeof(T));
    for (int c = 0; c < Count; c += kVectorsPerLine) __builtin_prefetch(offset_by(row, column_[c]));
    // A row of one vector is a power of two long, and so stays within a line.
    if constexpr (Count > 1) __builtin_prefetch(offset_by(row, column_[Count - 1] + Lanes - 1));
  }

  // x, but with those of `other` in the columns that an earlier tile covers.
  FASTFM_INLINE Values own_columns(Values x, const Values& other = {}) const {
    if constexpr (Lanes > 1) {
      if (column_[0] < start_) {
        for (int c = 0; c < Count; ++c)
          x.part[c] = from_lane(start_ - column_[c], x.part[c], other.part[c]);
      }
    }
    return x;
  }

  // One vector whose lanes add up to the tile's columns, less those that an earlier vector covers.
  FASTFM_INLINE Vec<A, Lanes> fold(const Values& x) const {
    if constexpr (Lanes == 1) {
      return Vec<A, 1>{x.part[0]};
    } else {
      Vec<A, Lanes> total = from_lane(start_ - column_[0], x.part[0]);
      for (int c = 1; c < Count; ++c)
        total += from_lane(start_ + c * Lanes - column_[c], x.part[c]);
      return total;
    }
  }

  FASTFM_INLINE A sum(const Values& x) const { return sum_lanes<A, Lanes>(fold(x)); }

 private:
  FASTFM_INLINE static Vec<A, Lanes> from_lane(A first, Vec<A, Lanes> x,
                                               Vec<A, Lanes> before = Vec<A, Lanes>{}) {
    Vec<A, Lanes> lane{};
    for (int l = 0; l < Lanes; ++l) lane[l] = l;
    return lane >= first ? x : before;
  }

  int64_t start_;
  int64_t column_[Count];
};

template <class T>
struct TypeTag {
  using type = T;
};

// Calls fn(TypeTag<Tile>) with the widest vectors that fit in `dim`, shared evenly among tiles.
template <class A, int MaxVectors = 4, int Lanes = kVectorBytes / sizeof(A), class Fn>
void with_tile(int64_t dim, Fn&& fn) {
  if constexpr (Lanes > 1) {
    if (dim < Lanes) return with_tile<A, MaxVectors, Lanes / 2>(dim, fn);
    const int64_t vectors = ceil_div(dim, Lanes);
    const int64_t count =
        vectors <= MaxVectors ? vectors : ceil_div(vectors, ceil_div(vectors, MaxVectors));
    if (count == 2) return fn(TypeTag<Tile<A, Lanes, 2>>{});
    if constexpr (MaxVectors > 2 && Lanes * sizeof(A) == kVectorBytes) {
      if (count == 3) return fn(TypeTag<Tile<A, Lanes, 3>>{});
      if (count == 4) return fn(TypeTag<Tile<A, Lanes, 4>>{});
    }
  }
  fn(TypeTag<Tile<A, Lanes, 1>>{});
}

// AVX-512 has 32 registers; the others may have 16.
constexpr int kMaxVectors = kVectorBytes == 64 ? 4 : 2;

// Calls fn(tile) for each tile of a row. Their sizes differ by at most a vector.
template <class A, class Fn>
FASTFM_INLINE inline void for_each_tile(int64_t columns, const Fn& fn) {
  constexpr int64_t kLanes = kVectorBytes / sizeof(A);
  for (int64_t start = 0, width; start < columns; start += width) {
    const int64_t vectors = ceil_div(columns - start, kLanes);
    width = std::min(columns, vectors * kLanes);
    if (vectors > kMaxVectors) width = ceil_div(vectors, ceil_div(vectors, kMaxVectors)) * kLanes;
    with_tile<A, kMaxVectors>(width, [&](auto tag) {
      const Fn local = fn;  // which no store can alias
      local(typename decltype(tag)::type(start, columns));
    });
  }
}

// The least width from `columns` up whose vectors are all whole, so that no two tiles overlap.
template <class A>
int64_t padded(int64_t columns) {
  constexpr int64_t kLanes = kVectorBytes / sizeof(A);
  if (columns >= kLanes) return ceil_div(columns, kLanes) * kLanes;
  return columns ? int64_t{1} << bit_width(columns - 1) : 0;
}

// Calls fn(T{}, TypeTag<Tile>) for rows of `dim` elements of `dtype`.
template <class Fn>
void with_row_type(DType dtype, int64_t dim, Fn&& fn) {
  with_dtype(dtype, [&](auto element) {
    with_tile<Acc<decltype(element)>>(dim, [&](auto tile) { fn(element, tile); });
  });
}

}  // namespace fastfm
