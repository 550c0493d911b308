#include "matrix.h"

#include "tile.h"

namespace fastfm {
namespace {

// AVX-512 has 32 registers for a product's sums and terms; the others may have 16.
constexpr int kMaxVectors = kVectorBytes == 64 ? 4 : 2;

// A matrix that is read one number at a time, and so may as well be transposed.
template <class A>
struct Strided {
  const A* data;
  int64_t rows, row_stride, column_stride;
};

// Calls store(tile, offset, sums) for the product's rows from `row` on: Rows at once, then the
// rest.
template <int Rows, class A, class Tile, class Store>
FASTFM_INLINE inline void multiply_tile(const Strided<A>& left, const Matrix<A>& right,
                                        const Tile& tile, int64_t row, const Store& store) {
  for (; row + Rows <= left.rows; row += Rows) {
    typename Tile::Values sums[Rows] = {};
    for (int64_t i = 0; i < right.rows; ++i) {
      const auto term = tile.load(right.data + i * right.columns);
      const A* scales = left.data + row * left.row_stride + i * left.column_stride;
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sums[r].add_product(term, scales[r * left.row_stride]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) store(tile, (row + r) * right.columns, sums[r]);
  }
  if constexpr (Rows > 1) multiply_tile<Rows == 6 ? 4 : Rows / 2>(left, right, tile, row, store);
}

// Calls fn(tile) for each tile of a row.
template <class A, class Fn>
FASTFM_INLINE inline void for_each_tile(int64_t columns, const Fn& fn) {
  with_tile<A, kMaxVectors>(columns, [&](auto tag) {
    using Tile = typename decltype(tag)::type;
    const Fn local = fn;  // which no store can alias
    for (int64_t column = 0; column < columns; column += Tile::kWidth) local(Tile(column, columns));
  });
}

template <class A, class Store>
FASTFM_INLINE inline void multiply_strided(Strided<A> left, Matrix<A> right, Store store) {
  for_each_tile<A>(right.columns, [=](auto tile) FASTFM_INLINE {
    // Enough sums to hide the latency of a multiply-add, and few enough to stay in registers.
    multiply_tile<decltype(tile)::kVectors == kMaxVectors ? 6 : 8>(left, right, tile, 0, store);
  });
}

}  // namespace

template <class A>
void multiply(Matrix<A> left, Matrix<A> right, A* out, Finish<A> finish) {
  multiply_strided<A>({left.data, left.rows, left.columns, 1}, right,
                      [=](const auto& tile, int64_t at, auto sums) FASTFM_INLINE {
                        if (finish.bias) sums = sums + tile.load(finish.bias);
                        if (finish.relu) sums = sums.where_open(sums);
                        if (finish.open) sums = sums.where_open(tile.load(finish.open + at));
                        tile.store(out + at, sums);
                      });
}

template <class A>
void add_transposed_product(Matrix<A> left, Matrix<A> right, A* out) {
  multiply_strided<A>({left.data, left.columns, 1, left.columns}, right,
                      [=](const auto& tile, int64_t at, auto sums) FASTFM_INLINE {
                        tile.store(out + at, tile.load(out + at) + tile.own_columns(sums));
                      });
}

template <class A>
void transpose(Matrix<A> matrix, A* out) {
  for (int64_t c = 0; c < matrix.columns; ++c) {
    for (int64_t r = 0; r < matrix.rows; ++r) *out++ = matrix.data[r * matrix.columns + c];
  }
}

template <class A>
void add_row_dots(Matrix<A> matrix, const A* other, int64_t other_stride, A* out) {
  for_each_tile<A>(matrix.columns, [=](auto tile) {
    for (int64_t r = 0, at = 0; r < matrix.rows; ++r, at += matrix.columns) {
      out[r] += tile.sum(tile.load(matrix.data + at) * tile.load(other + r * other_stride));
    }
  });
}

template <class A>
void scale_rows(Matrix<A> matrix, const A* scales, A* out) {
  for_each_tile<A>(matrix.columns, [=](auto tile) {
    for (int64_t r = 0, at = 0; r < matrix.rows; ++r, at += matrix.columns) {
      tile.store(out + at, tile.load(matrix.data + at) * scales[r]);
    }
  });
}

#define FASTFM_INSTANTIATE(A)                                     \
  template void multiply(Matrix<A>, Matrix<A>, A*, Finish<A>);    \
  template void add_transposed_product(Matrix<A>, Matrix<A>, A*); \
  template void transpose(Matrix<A>, A*);                         \
  template void add_row_dots(Matrix<A>, const A*, int64_t, A*);   \
  template void scale_rows(Matrix<A>, const A*, A*);
FASTFM_INSTANTIATE(float)
FASTFM_INSTANTIATE(double)

}  // namespace fastfm
