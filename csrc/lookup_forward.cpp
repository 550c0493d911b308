#include "field_aware.h"
#include "lookup.h"
#include "memory.h"
#include "pair_sum.h"
#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kShortBag = 6;  // ids, on average

// The stages of the one pooling loop that a caller can switch on.
enum class Stages { Sum, Pairs, PairsAndTotal };

template <class T, class Tile, Stages stages>
void pool(const Lookup& lookup, int64_t first_bag, int64_t last_bag, T* out, T* first) {
  using A = Acc<T>;
  const Bags bags = lookup.bags;
  const Terms<T> terms(lookup);
  const int64_t dim = lookup.dim;
  const bool mean = lookup.pooling == Pooling::Mean;
  const bool with_linear = stages != Stages::Sum && first;
  A* const saved = static_cast<A*>(lookup.saved);
  const A* const shared = static_cast<const A*>(lookup.shared);
  RowReader reader(bags, first_bag, last_bag);

  for (int64_t bag = first_bag; bag < last_bag; ++bag) {
    const int64_t begin = bags.start(bag), size = bags.start(bag + 1) - begin;
    const int64_t* const rows = reader.read(begin, begin + size);
    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      PairSum<typename Tile::Values> sums;
      if (stages == Stages::Pairs && shared) {
        sums.pairs = tile.load(shared);
        sums.total.high = tile.load(shared + dim);
      }
      A linear_sum = 0;
      int64_t present = size;
      for (int64_t j = 0; j < size; ++j) {
        if (terms.lookahead) {
          tile.prefetch(terms.row(rows[j + terms.lookahead]));
          if (with_linear) __builtin_prefetch(terms.linear_row(rows[j + terms.lookahead]));
        }
        if (__builtin_expect(rows[j] == kAbsent, 0)) {
          --present;
          continue;
        }
        const A value = terms.value(begin + j);
        sums.add(tile.load(terms.row(rows[j])) * value);
        if (with_linear) linear_sum += load_one(terms.linear_row(rows[j])) * value;
      }

      if constexpr (stages == Stages::Sum) {
        const A scale = mean && present ? A(1) / present : 1;
        tile.store(out + bag * dim, sums.total.high * scale);
        if (saved) saved[bag] = scale;
      } else {
        tile.store(out + bag * dim, sums.pairs);
        if (with_linear) store_one(first + bag, linear_sum);
      }
      if constexpr (stages == Stages::PairsAndTotal) {
        tile.store(saved + 2 * bag * dim, sums.total.high);
        tile.store(saved + (2 * bag + 1) * dim, sums.total.low);
      }
    }
  }
}

// The end of a short ragged bag is a branch that the processor cannot predict, and that costs more
// than the bag. So this keeps one running sum, which a mask clears where a bag starts. It adds in
// the same order as `pool`, and needs rows of one tile and no padding.
template <class T, class Tile>
void sum_short_bags(const Lookup& lookup, int64_t first_bag, int64_t last_bag, T* out, T*) {
  using A = Acc<T>;
  using Values = typename Tile::Values;
  constexpr int64_t kStep = 64;
  const Terms<T> terms(lookup);
  const int64_t* const offsets = lookup.bags.offsets;
  const int64_t dim = lookup.dim, last = offsets[last_bag];
  const bool mean = lookup.pooling == Pooling::Mean;
  A* const saved = static_cast<A*>(lookup.saved);
  const Tile tile(0, dim);
  RowReader reader(lookup.bags, first_bag, last_bag);
  A goes_on[kStep];
  Values sum_before[kStep + 1];
  sum_before[0] = sum_before[kStep] = {};

  for (int64_t begin = offsets[first_bag], started = first_bag, bag = first_bag; bag < last_bag;) {
    const int64_t end = std::min(begin + kStep, last);
    const int64_t* const rows = reader.read(begin, end);
    std::fill_n(goes_on, kStep, 1);
    for (; offsets[started] < end; ++started) goes_on[offsets[started] - begin] = 0;
    Values sum = sum_before[kStep];
    for (int64_t j = 0; j < end - begin; ++j) {
      if (terms.lookahead) tile.prefetch(terms.row(rows[j + terms.lookahead]));
      const Values term = tile.load(terms.row(rows[j])) * terms.value(begin + j);
      sum = sum.where_open(Values{} + goes_on[j]) + term;
      sum_before[j + 1] = sum;
    }
    for (; bag < last_bag && offsets[bag + 1] <= end; ++bag) {
      const int64_t size = offsets[bag + 1] - offsets[bag];
      const A scale = mean ? A(1) / std::max<int64_t>(size, 1) : 1;
      const Values& total = sum_before[(offsets[bag + 1] - begin) & -size >> 63];
      tile.store(out + bag * dim, total * scale);
      if (saved) saved[bag] = scale;
    }
    begin = end;
  }
}

// Fixed bags of one need no pooling, whose set-up would cost more than the row.
template <class T, class Tile>
void gather(const Lookup& lookup, int64_t first, int64_t last, T* out, T*) {
  constexpr int64_t kStep = 64;
  const Terms<T> terms(lookup);
  const int64_t dim = lookup.dim;
  RowReader reader(lookup.bags, first, last);
  for (int64_t begin = first; begin < last; begin += kStep) {
    const int64_t size = std::min(kStep, last - begin);
    const int64_t* const rows = reader.read(begin, begin + size);
    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      for (int64_t j = 0; j < size; ++j) {
        if (terms.lookahead) tile.prefetch(terms.row(rows[j + terms.lookahead]));
        typename Tile::Values term{};
        if (rows[j] != kAbsent) term = tile.load(terms.row(rows[j])) * terms.value(begin + j);
        tile.store(out + (begin + j) * dim, term);
      }
    }
  }
}

}  // namespace

void lookup_forward(const Lookup& lookup, void* out, void* first) {
  const Bags& bags = lookup.bags;
  if (lookup.is_field_aware()) return field_aware_forward(lookup, out, first);
  with_row_type(lookup.dtype, lookup.dim, [&](auto element, auto tag) {
    using T = decltype(element);
    using Tile = typename decltype(tag)::type;
    const bool short_bags = bags.offsets && bags.entries < kShortBag * bags.count &&
                            bags.padding_row == kAbsent && lookup.dim <= Tile::kWidth;
    const auto sum = short_bags ? sum_short_bags<T, Tile> : pool<T, Tile, Stages::Sum>;
    const auto kernel = lookup.pooling == Pooling::None    ? gather<T, Tile>
                        : lookup.pooling != Pooling::Pairs ? sum
                        : lookup.saved                     ? pool<T, Tile, Stages::PairsAndTotal>
                                                           : pool<T, Tile, Stages::Pairs>;
    prefer_huge_pages(out, bags.count * lookup.dim * sizeof(T));
    parallel_for(bags.count, bags.per_task(lookup.dim), [&](int64_t begin, int64_t end) {
      kernel(lookup, begin, end, static_cast<T*>(out), static_cast<T*>(first));
    });
  });
}

}  // namespace fastfm
