#include "matrix.h"

#include "tile.h"

namespace fastfm {
namespace {

// Calls store(tile, row, sums) for the product's rows from `row` on: Rows at once, then the rest.
template <int Rows, class A, class Tile, class Store>
FASTFM_INLINE inline void multiply_tile(const Left<A>& left, const Matrix<A>& right,
                                        const Tile& tile, int64_t row, const Store& store) {
  for (; row + Rows <= left.rows; row += Rows) {
    typename Tile::Values sums[Rows] = {};
    for (int64_t i = 0; i < right.rows; ++i) {
      const auto term = tile.load(right.row(i));
      const A* scales = left.data + row * left.row_stride + i * left.column_stride;
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sums[r].add_product(term, scales[r * left.row_stride]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) store(tile, row + r, sums[r]);
  }
  // A few rows take as long as many, so the rest go in one piece wherever the tile is a common one.
  constexpr bool kCommon = Tile::kLanes * sizeof(A) == kVectorBytes;
  if constexpr (Rows > 1) {
    if (row < left.rows)
      multiply_tile<kCommon ? Rows - 1 : Rows / 2>(left, right, tile, row, store);
  }
}

template <class A, class Store>
FASTFM_INLINE inline void multiply_into(Left<A> left, Matrix<A> right, Store store) {
  for_each_tile<A>(right.columns, [=](auto tile) FASTFM_INLINE {
    // Enough sums to hide the latency of a multiply-add, and few enough to stay in registers.
    multiply_tile<decltype(tile)::kVectors == kMaxVectors ? 6 : 8>(left, right, tile, 0, store);
  });
}

}  // namespace

template <class A>
void multiply(const Left<A>& left, const Matrix<A>& right, Target<A> out, const Finish<A>& finish) {
  multiply_into(left, right, [=](const auto& tile, int64_t r, auto sums) FASTFM_INLINE {
    if (finish.addend) sums = sums + tile.load(finish.addend + r * finish.addend_stride);
    if (finish.relu) sums = sums.relu();
    if (finish.open) sums = sums.where_open(tile.load(finish.open + r * out.stride));
    tile.store(out.row(r), sums);
  });
}

template <class A>
void multiply(const Left<A>& left, const Matrix<A>& right, Target<A> out) {
  multiply_into(left, right, [=](const auto& tile, int64_t r, auto sums) FASTFM_INLINE {
    tile.store(out.row(r), sums);
  });
}

template <class A>
void add_product(const Left<A>& left, const Matrix<A>& right, Target<A> out) {
  multiply_into(left, right, [=](const auto& tile, int64_t r, auto sums) FASTFM_INLINE {
    tile.store(out.row(r), tile.load(out.row(r)) + tile.own_columns(sums));
  });
}

template <class A>
void transpose(const Matrix<A>& matrix, Target<A> out) {
  with_tile<A, 1>(std::min(matrix.rows, matrix.columns), [matrix, out](auto tag) {
    constexpr int kSide = decltype(tag)::type::kLanes;
    // As with a tile, a square that would pass an edge moves back.
    for (int64_t row = 0; row < matrix.rows; row += kSide) {
      for (int64_t column = 0; column < matrix.columns; column += kSide) {
        const int64_t r = std::min(row, matrix.rows - kSide),
                      c = std::min(column, matrix.columns - kSide);
        Vec<A, kSide> square[kSide];
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) square[i] = load<kSide>(matrix.row(r + i) + c);
        transpose_square<kSide>(square);
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) store<kSide>(out.row(c + i) + r, square[i]);
      }
    }
  });
}

template <class A>
void add_row_dots(Matrix<A> matrix, const A* other, int64_t other_stride, A* out) {
  for_each_tile<A>(matrix.columns, [=](auto tile) {
    for (int64_t r = 0; r < matrix.rows; ++r) {
      out[r] += tile.sum(tile.load(matrix.row(r)) * tile.load(other + r * other_stride));
    }
  });
}

template <class A>
void scale_rows(Matrix<A> matrix, const A* scales, A* out) {
  for_each_tile<A>(matrix.columns, [=](auto tile) {
    for (int64_t r = 0; r < matrix.rows; ++r) {
      tile.store(out + r * matrix.stride, tile.load(matrix.row(r)) * scales[r]);
    }
  });
}

#define FASTFM_INSTANTIATE(A)                                                            \
  template void multiply(const Left<A>&, const Matrix<A>&, Target<A>, const Finish<A>&); \
  template void multiply(const Left<A>&, const Matrix<A>&, Target<A>);                   \
  template void add_product(const Left<A>&, const Matrix<A>&, Target<A>);                \
  template void transpose(const Matrix<A>&, Target<A>);                                  \
  template void add_row_dots(Matrix<A>, const A*, int64_t, A*);                          \
  template void scale_rows(Matrix<A>, const A*, A*);
FASTFM_INSTANTIATE(float)
FASTFM_INSTANTIATE(double)

}  // namespace fastfm
