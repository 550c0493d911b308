#include "softmax.h"

#include <array>
#include <limits>

#include "tile.h"

namespace fastfm {
namespace {

constexpr double kLn2 = 0.693147180559945309417;

// The Taylor series of 2^f, long enough to be right to a rounding from f = -1/2 to 1/2.
template <class A>
constexpr auto kSeries = [] {
  std::array<A, sizeof(A) == 4 ? 7 : 13> terms{};
  double term = 1;
  for (size_t n = 0; n < terms.size(); term *= kLn2 / ++n) terms[n] = term;
  return terms;
}();

// e^x for x <= 0, as 2^n 2^f with a whole n. What would be subnormal is 0, and NaN stays NaN.
template <class A, class V>
FASTFM_INLINE inline V exponential(V x) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::exp(x);
  } else {
    using Limits = std::numeric_limits<A>;
    using Bits = Vec<std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>, sizeof(V) / sizeof(A)>;
    constexpr int kFractionBits = Limits::digits - 1;
    // Adding this rounds to a whole number, and leaves the exponent of 2^n in the last bits.
    constexpr A kShift = (uint64_t{3} << (kFractionBits - 1)) + (Limits::max_exponent - 1);
    const V log2e = V{} + A(1 / kLn2);
    const V shifted = multiply_add(x, log2e, V{} + kShift);
    const V f = multiply_add(x, log2e, kShift - shifted);
    V series = V{} + kSeries<A>.back();
#pragma GCC unroll 16
    for (int n = kSeries<A>.size() - 2; n >= 0; --n)
      series = multiply_add(series, f, V{} + kSeries<A>[n]);
    return x < A(Limits::min_exponent * kLn2) ? V{} : series * (V)((Bits)shifted << kFractionBits);
  }
}

// Each of these takes the sums of a tile's columns to those of the whole softmax.
struct EachColumn {
  template <class Values>
  FASTFM_INLINE static Values largest(Values x) {
    return x;
  }
  template <class Values>
  FASTFM_INLINE static Values total(Values x) {
    return x;
  }
};

template <class A>
struct AllColumns {
  template <int Lanes>
  FASTFM_INLINE static Pack<A, Lanes, 1> largest(Pack<A, Lanes, 1> x) {
    const auto lanes = read_as<std::array<A, Lanes>>(&x);
    return Pack<A, Lanes, 1>{} + *std::max_element(lanes.begin(), lanes.end());
  }
  template <int Lanes>
  FASTFM_INLINE static Pack<A, Lanes, 1> total(Pack<A, Lanes, 1> x) {
    return Pack<A, Lanes, 1>{} + sum_lanes<A, Lanes>(read_as<Vec<A, Lanes>>(&x));
  }
};

template <class Over, class A, class Tile>
FASTFM_INLINE inline void forward(const Tile& tile, Target<A> scores, int64_t rows) {
  using Values = typename Tile::Values;
  Values largest = Values{} + -std::numeric_limits<A>::infinity(), total{};
  for (int64_t r = 0; r < rows; ++r) largest = tile.load(scores.row(r)).at_least(largest);
  largest = Over::largest(largest);
  for (int64_t r = 0; r < rows; ++r) {
    Values x = tile.load(scores.row(r)) - largest;
#pragma GCC unroll 4
    for (auto& part : x.part) part = exponential<A>(part);
    total = total + x;
    tile.store(scores.row(r), x);
  }
  const Values scale = (Values{} + A(1)) / Over::total(total);
  for (int64_t r = 0; r < rows; ++r) tile.store(scores.row(r), tile.load(scores.row(r)) * scale);
}

// The mean comes from these same numbers, so a weight of 1 gives a gradient of exactly 0.
template <class Over, class A, class Tile>
FASTFM_INLINE inline void backward(const Tile& tile, Matrix<A> weights, Target<A> grad) {
  typename Tile::Values mean{};
  for (int64_t r = 0; r < weights.rows; ++r)
    mean.add_product(tile.load(weights.row(r)), tile.load(grad.row(r)));
  mean = Over::total(mean);
  for (int64_t r = 0; r < weights.rows; ++r) {
    tile.store(grad.row(r), tile.load(weights.row(r)) * (tile.load(grad.row(r)) - mean));
  }
}

// Calls fn(tile, width) to take a list as rows of one vector.
template <class A, class Fn>
void as_rows(int64_t count, const Fn& fn) {
  with_tile<A, 1>(count, [&](auto tag) {
    constexpr int kLanes = decltype(tag)::type::kLanes;
    fn(Tile<A, kLanes, 1>(0, kLanes), kLanes);
  });
}

}  // namespace

template <class A>
void softmax_columns(Target<A> scores, int64_t rows, int64_t columns) {
  for_each_tile<A>(columns,
                   [=](auto tile) FASTFM_INLINE { forward<EachColumn, A>(tile, scores, rows); });
}

template <class A>
void softmax_columns_backward(const Matrix<A>& weights, A* grad) {
  for_each_tile<A>(weights.columns, [=](auto tile) FASTFM_INLINE {
    backward<EachColumn, A>(tile, weights, {grad, weights.stride});
  });
}

template <class A>
void softmax(A* scores, int64_t count) {
  as_rows<A>(count, [=](auto tile, int64_t width) FASTFM_INLINE {
    forward<AllColumns<A>, A>(tile, {scores, width}, count / width);
  });
}

template <class A>
void softmax_backward(const A* weights, A* grad, int64_t count) {
  as_rows<A>(count, [=](auto tile, int64_t width) FASTFM_INLINE {
    backward<AllColumns<A>, A>(tile, {weights, count / width, width}, {grad, width});
  });
}

#define FASTFM_INSTANTIATE(A)                                   \
  template void softmax_columns(Target<A>, int64_t, int64_t);   \
  template void softmax_columns_backward(const Matrix<A>&, A*); \
  template void softmax(A*, int64_t);                           \
  template void softmax_backward(const A*, A*, int64_t);
FASTFM_INSTANTIATE(float)
FASTFM_INSTANTIATE(double)

}  // namespace fastfm
