// The sum over pairs and its gradient, in forms that do not cancel. The build turns fused
// multiply-add off: both passes must round each term alike, or it would not drop out of its total.
#pragma once

#include "simd.h"

namespace fastfm {

// A sum, and what rounding took from it.
template <class Values>
struct Total {
  Values high{}, low{};

  FASTFM_INLINE void add(const Values& term) {
    const Values sum = high + term;
    const Values taken = sum - high;
    low = low + ((high - (sum - taken)) + (term - taken));
    high = sum;
  }

  // The sum of the other terms, however much smaller than this one they are.
  FASTFM_INLINE Values without(const Values& term) const { return (high - term) + low; }
};

// A caller that never reads `total.low` or `pairs` does not pay for it.
template <class Values>
struct PairSum {
  Total<Values> total;
  Values pairs{};

  FASTFM_INLINE void add(const Values& term) {
    pairs = pairs + total.high * term;
    total.add(term);
  }
};

}  // namespace fastfm
