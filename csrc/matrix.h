// Arithmetic on matrices that are small enough to stay in the cache, where a BLAS call would spend
// its time setting up. A is float or double. Results never overlap inputs.
#pragma once

#include <cstdint>

namespace fastfm {

// A product's left side. It is read one number at a time, and so may as well be transposed.
template <class A>
struct Left {
  const A* data;
  int64_t rows, row_stride, column_stride;
};

template <class A>
struct Matrix {
  const A* data;
  int64_t rows, columns, stride = columns;

  const A* row(int64_t r) const { return data + r * stride; }
  operator Left<A>() const { return {data, rows, stride, 1}; }
  Left<A> transposed() const { return {data, columns, 1, stride}; }
};

// Where a result's rows go.
template <class A>
struct Target {
  A* data;
  int64_t stride;

  A* row(int64_t r) const { return data + r * stride; }
};

// What happens to a product before it is stored. As in torch, NaN passes a ReLU.
template <class A>
struct Finish {
  const A* addend = nullptr;
  int64_t addend_stride = 0;  // 0 for a bias
  bool relu = false;
  // The product becomes 0 wherever this, which is laid out like the result, is 0 or less.
  const A* open = nullptr;
};

// out = finish(left @ right).
template <class A>
void multiply(const Left<A>& left, const Matrix<A>& right, Target<A> out, const Finish<A>& finish);

// out = left @ right.
template <class A>
void multiply(const Left<A>& left, const Matrix<A>& right, Target<A> out);

// out += left @ right.
template <class A>
void add_product(const Left<A>& left, const Matrix<A>& right, Target<A> out);

template <class A>
void transpose(const Matrix<A>& matrix, Target<A> out);

// out[r] += the dot product of row r with the numbers from other + r * other_stride.
template <class A>
void add_row_dots(Matrix<A> matrix, const A* other, int64_t other_stride, A* out);

// Row r of out, which is laid out like the matrix, is scales[r] times row r.
template <class A>
void scale_rows(Matrix<A> matrix, const A* scales, A* out);

}  // namespace fastfm
