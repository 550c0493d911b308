// Arithmetic on matrices that are small enough to stay in the cache, where a BLAS call would spend
// its time setting up. A is float or double. Results never overlap inputs.
#pragma once

#include <cstdint>

namespace fastfm {

// Rows follow one another without gaps.
template <class A>
struct Matrix {
  const A* data;
  int64_t rows, columns;
};

// What happens to a product before it is stored. As in torch, NaN passes a ReLU.
template <class A>
struct Finish {
  const A* bias;  // [columns], or null
  bool relu;
  const A* open;  // If not null, the product becomes 0 wherever this matrix is 0 or less.
};

// out = finish(left @ right).
template <class A>
void multiply(Matrix<A> left, Matrix<A> right, A* out, Finish<A> finish);

// out += left.T @ right.
template <class A>
void add_transposed_product(Matrix<A> left, Matrix<A> right, A* out);

template <class A>
void transpose(Matrix<A> matrix, A* out);

// out[r] += the dot product of row r with the numbers from other + r * other_stride.
template <class A>
void add_row_dots(Matrix<A> matrix, const A* other, int64_t other_stride, A* out);

// Row r of out is scales[r] times row r.
template <class A>
void scale_rows(Matrix<A> matrix, const A* scales, A* out);

}  // namespace fastfm
