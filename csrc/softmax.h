// Softmax and its gradient, in place. A is float or double.
#pragma once

#include "matrix.h"

namespace fastfm {

// Along each column, so that no sum crosses a vector's lanes. `columns` must be padded().
template <class A>
void softmax_columns(Target<A> scores, int64_t rows, int64_t columns);

// Turns the gradient of the weights, which is laid out like them, into that of the scores.
template <class A>
void softmax_columns_backward(const Matrix<A>& weights, A* grad);

// Over one list. Its length must be padded(), with scores of minus infinity and finite gradients.
template <class A>
void softmax(A* scores, int64_t count);

template <class A>
void softmax_backward(const A* weights, A* grad, int64_t count);

}  // namespace fastfm
