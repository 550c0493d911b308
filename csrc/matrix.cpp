#include "matrix.h"

#include "tile.h"

namespace fastfm {
namespace {

enum class Finish { Store, Relu, Add };

// A matrix that is read one number at a time, and so may as well be transposed.
template <class A>
struct Strided {
  const A* data;
  int64_t rows, row_stride, column_stride;
};

// The product's rows from `row` on, in this tile's columns: Rows at a time, then the rest.
template <Finish finish, int Rows, class A, class Tile>
FASTFM_INLINE inline void multiply_tile(Strided<A> left, Matrix<A> right, A* out, const Tile& tile,
                                        int64_t row) {
  for (; row + Rows <= left.rows; row += Rows) {
    typename Tile::Values sums[Rows] = {};
    for (int64_t i = 0; i < right.rows; ++i) {
      const auto term = tile.load(right.data + i * right.columns);
      const A* scales = left.data + row * left.row_stride + i * left.column_stride;
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sums[r].add_product(term, scales[r * left.row_stride]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      A* target = out + (row + r) * right.columns;
      if constexpr (finish == Finish::Add) sums[r] = tile.load(target) + tile.own_columns(sums[r]);
      tile.store(target, finish == Finish::Relu ? sums[r].relu() : sums[r]);
    }
  }
  if constexpr (Rows > 1) multiply_tile<finish, Rows / 2>(left, right, out, tile, row);
}

// Calls fn(tile) for each tile of a row.
template <class A, class Fn>
void for_each_tile(int64_t columns, Fn fn) {
  with_tile<A>(columns, [=](auto tag) {
    using Tile = typename decltype(tag)::type;
    for (int64_t column = 0; column < columns; column += Tile::kWidth) fn(Tile(column, columns));
  });
}

template <Finish finish, class A>
void multiply_strided(Strided<A> left, Matrix<A> right, A* out) {
  for_each_tile<A>(right.columns, [=](auto tile) {
    // Enough sums to hide the latency of a multiply-add, and few enough to stay in registers.
    constexpr int kVectors = decltype(tile)::kVectors;
    constexpr int kRows = kVectors == 1 ? 8 : kVectors < 4 || kVectorBytes == 64 ? 4 : 2;
    multiply_tile<finish, kRows>(left, right, out, tile, 0);
  });
}

}  // namespace

template <class A>
void multiply(Matrix<A> left, Matrix<A> right, A* out) {
  multiply_strided<Finish::Store, A>({left.data, left.rows, left.columns, 1}, right, out);
}

template <class A>
void multiply_relu(Matrix<A> left, Matrix<A> right, A* out) {
  multiply_strided<Finish::Relu, A>({left.data, left.rows, left.columns, 1}, right, out);
}

template <class A>
void add_transposed_product(Matrix<A> left, Matrix<A> right, A* out) {
  multiply_strided<Finish::Add, A>({left.data, left.columns, 1, left.columns}, right, out);
}

template <class A>
void transpose(Matrix<A> matrix, A* out) {
  for (int64_t c = 0; c < matrix.columns; ++c) {
    for (int64_t r = 0; r < matrix.rows; ++r) *out++ = matrix.data[r * matrix.columns + c];
  }
}

template <class A>
void add_row_dots(Matrix<A> matrix, const A* other, A* out) {
  for_each_tile<A>(matrix.columns, [=](auto tile) {
    for (int64_t r = 0, at = 0; r < matrix.rows; ++r, at += matrix.columns) {
      out[r] += tile.sum(tile.load(matrix.data + at) * tile.load(other + at));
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
  template void multiply(Matrix<A>, Matrix<A>, A*);               \
  template void multiply_relu(Matrix<A>, Matrix<A>, A*);          \
  template void add_transposed_product(Matrix<A>, Matrix<A>, A*); \
  template void transpose(Matrix<A>, A*);                         \
  template void add_row_dots(Matrix<A>, const A*, A*);            \
  template void scale_rows(Matrix<A>, const A*, A*);
FASTFM_INSTANTIATE(float)
FASTFM_INSTANTIATE(double)

}  // namespace fastfm
