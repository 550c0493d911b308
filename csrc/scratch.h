// Kernels that are bound by arithmetic copy their rows from tensors of any dtype to scratch in A,
// float or double, and work there on whole vectors.
#pragma once

#include "fields.h"
#include "matrix.h"
#include "tile.h"

namespace fastfm {

// Rows that start as zeros, each padded().
template <class A>
class Scratch {
 public:
  Scratch(int64_t rows, int64_t columns, int64_t slack = 0)
      : rows_(rows),
        columns_(columns),
        stride_(stride_for(columns + slack)),
        data_(rows * stride_) {}

  A* row(int64_t r) { return data_.data() + r * stride_; }
  Target<A> at(int64_t r = 0, int64_t column = 0) { return {row(r) + column, stride_}; }

  Matrix<A> part(int64_t r, int64_t rows, int64_t column, int64_t columns) const {
    return {data_.data() + r * stride_ + column, rows, columns, stride_};
  }
  Matrix<A> rows(int64_t r, int64_t count) const { return part(r, count, 0, columns_); }
  Matrix<A> all() const { return rows(0, rows_); }

  void clear() { std::fill(data_.begin(), data_.end(), A(0)); }

  Scratch& operator+=(const Scratch& other) {
    for (size_t i = 0; i < data_.size(); ++i) data_[i] += other.data_[i];
    return *this;
  }

  // Rows that lie a large power of two apart would compete for a few of the cache's sets.
  static int64_t stride_for(int64_t columns) {
    const int64_t stride = padded<A>(columns);
    constexpr int64_t kLine = kCacheLine / sizeof(A);
    return stride % (8 * kLine) ? stride : stride + kLine;
  }

 private:
  int64_t rows_, columns_, stride_;
  AlignedVector<A> data_;
};

// The matrix with the columns after it that fill its last vector. Their results mean nothing.
template <class A>
Matrix<A> whole_vectors(Matrix<A> matrix) {
  matrix.columns = padded<A>(matrix.columns);
  return matrix;
}

// Part of a tensor: its rows lie `stride` elements apart, from element `start`.
struct Place {
  DType dtype;
  int64_t start, stride;
};

template <class A>
void read_rows(const void* tensor, Place place, int64_t rows, int64_t columns, Target<A> out);

template <class A>
void write_rows(const Matrix<A>& matrix, void* tensor, Place place);

// The fields of each sample in turn.
template <class A>
void read_samples(const Fields& x, int64_t first, int64_t samples, Scratch<A>& out) {
  const int64_t step = x.sample_stride == x.count * x.field_stride ? samples : 1;
  for (int64_t s = 0; s < samples; s += step) {
    read_rows(x.data, {x.dtype, (first + s) * x.sample_stride, x.field_stride}, step * x.count,
              x.dim, out.at(s * x.count));
  }
}

}  // namespace fastfm
