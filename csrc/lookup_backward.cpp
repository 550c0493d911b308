#include "field_aware.h"
#include "lookup.h"
#include "memory.h"
#include "pair_sum.h"
#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kSparseRunEntries = 1 << 17;
// A dense gradient passes through scratch, which this bounds for each thread.
constexpr int64_t kDenseRunElements = 1 << 19;
constexpr int64_t kElementsMadeReady = 2048;
constexpr int64_t kSlotsAhead = 32;

// The gradient that reaches a term, value * row, from one tile of its bag's pooled result.
template <class T, class Tile, bool pairs>
class TermGradient {
 public:
  using Values = typename Tile::Values;

  FASTFM_INLINE TermGradient(const Lookup& lookup, const Upstream& grad, const Tile& tile,
                             int64_t bag)
      : grad_(tile.own_columns(tile.load(static_cast<const T*>(grad.out) + bag * lookup.dim))) {
    const Acc<T>* saved = static_cast<const Acc<T>*>(lookup.saved);
    if constexpr (pairs) {
      total_.high = tile.load(saved + 2 * bag * lookup.dim);
      total_.low = tile.load(saved + (2 * bag + 1) * lookup.dim);
    } else if (saved) {
      grad_ = grad_ * saved[bag];
    }
  }

  FASTFM_INLINE Values operator()(const Values& term) const {
    return pairs ? grad_ * total_.without(term) : grad_;
  }

 private:
  Values grad_;
  Total<Values> total_;
};

template <class T, class Tile, bool pairs>
void value_gradients(const Lookup lookup, const Upstream grad, int64_t first_bag, int64_t last_bag,
                     Acc<T>* target) {
  const Bags& bags = lookup.bags;
  const Terms<T> terms(lookup);
  RowReader reader(bags, first_bag, last_bag);

  for (int64_t bag = first_bag; bag < last_bag; ++bag) {
    const int64_t begin = bags.start(bag), size = bags.start(bag + 1) - begin;
    const int64_t* const rows = reader.read(begin, begin + size);
    Acc<T>* const sums = target + begin;
    const Acc<T> grad_first = grad.first_of<T>(bag);
    for (int64_t j = 0; j < size; ++j) {
      const bool counts = grad.first && rows[j] != kAbsent;
      sums[j] = counts ? grad_first * load_one(terms.linear_row(rows[j])) : 0;
    }
    for (int64_t column = 0; column < lookup.dim; column += Tile::kWidth) {
      const Tile tile(column, lookup.dim);
      const TermGradient<T, Tile, pairs> term_gradient(lookup, grad, tile, bag);
      for (int64_t j = 0; j < size; ++j) {
        if (terms.lookahead) {
          tile.prefetch(terms.row(rows[j + terms.lookahead]));
          if (grad.first) __builtin_prefetch(terms.linear_row(rows[j + terms.lookahead]));
        }
        if (rows[j] == kAbsent) continue;
        const auto weights = tile.load(terms.row(rows[j]));
        sums[j] += tile.sum(weights * term_gradient(weights * terms.value(begin + j)));
      }
    }
  }
}

// Sums the run's gradients into its slots: weight [slots, K] and linear [slots], or null.
template <class T, class Tile, bool pairs>
void slot_gradients(const Lookup lookup, const Upstream grad, const MergedBags& run, Acc<T>* weight,
                    Acc<T>* linear) {
  const Bags& bags = lookup.bags;
  const Terms<T> terms(lookup);
  const int64_t dim = lookup.dim, slot_count = run.slot_count;
  const uint32_t* slots = run.slots.get();
  const int64_t* const rows = run.rows.get();
  if (linear) std::fill_n(linear, slot_count, 0);

  // Slots are numbered as they are first met, so new ones can be made ready in order, shortly
  // before their turn. Each row is then prefetched once, and its sum starts in the cache.
  const int64_t batch = ceil_div(kElementsMadeReady, dim);
  int64_t ready = 0;
  const auto make_ready = [&](int64_t slot) FASTFM_INLINE {
    const int64_t end = std::min(slot + batch, slot_count);
    std::fill(weight + ready * dim, weight + end * dim, 0);
    for (; ready < end; ++ready) {
      if (!pairs || !terms.lookahead || ready + batch >= slot_count) continue;
      for (int64_t column = 0; column < dim; column += Tile::kWidth) {
        Tile(column, dim).prefetch(terms.row(rows[ready + batch]));
      }
    }
  };

  for (int64_t bag = run.first, last = run.last; bag < last; ++bag) {
    const int64_t begin = bags.start(bag), size = bags.start(bag + 1) - begin;
    const Acc<T> grad_first = pairs ? grad.first_of<T>(bag) : 0;
    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      const TermGradient<T, Tile, pairs> term_gradient(lookup, grad, tile, bag);
      for (int64_t j = 0; j < size; ++j) {
        const int64_t slot = slots[j];
        if (__builtin_expect(slot == MergedBags::kNoSlot, 0)) continue;
        const Acc<T> value = terms.value(begin + j);
        if (pairs && linear && column == 0) linear[slot] += grad_first * value;
        if (pairs && !weight) continue;
        if (__builtin_expect(slot >= ready, 0)) make_ready(slot);
        typename Tile::Values term{};
        if constexpr (pairs) term = tile.load(terms.row(rows[slot])) * value;
        Acc<T>* sum = weight + slot * dim;
        tile.store(sum, tile.load(sum) + term_gradient(term) * value);
      }
    }
    slots += size;
  }
}

// Adds the slots whose rows are in [begin, end) into a table's gradient.
template <class A>
void add_slots(const MergedBags& run, const A* sums, int64_t dim, int64_t begin, int64_t end,
               A* table) {
  const int64_t* const rows = run.rows.get();
  std::unique_ptr<int64_t[]> own(new int64_t[run.slot_count + 1]);
  int64_t count = 0;
  for (int64_t slot = 0; slot < run.slot_count; ++slot) {
    own[count] = slot;
    count += uint64_t(rows[slot] - begin) < uint64_t(end - begin);
  }
  for (int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(table + rows[own[std::min(i + kSlotsAhead, count - 1)]] * dim, 1);
    A* __restrict target = table + rows[own[i]] * dim;
    const A* __restrict sum = sums + own[i] * dim;
    for (int64_t k = 0; k < dim; ++k) target[k] += sum[k];
  }
}

// Calls fn(Acc<T>{}, slot_gradients<...>).
template <class Fn>
void with_slot_kernel(const Lookup& lookup, Fn fn) {
  with_dtype(lookup.dtype, [&](auto element) {
    using T = decltype(element);
    void (*kernel)(Lookup, Upstream, const MergedBags&, Acc<T>*, Acc<T>*) = nullptr;
    with_tile<Acc<T>>(lookup.dim, [&](auto tag) {
      using Tile = typename decltype(tag)::type;
      kernel = lookup.pooling == Pooling::Pairs ? slot_gradients<T, Tile, true>
                                                : slot_gradients<T, Tile, false>;
    });
    if (lookup.is_field_aware()) kernel = field_aware_slot_gradients<Acc<T>>;
    fn(Acc<T>{}, kernel);
  });
}

}  // namespace

void lookup_values_backward(const Lookup& lookup, const Upstream& grad, void* grad_values) {
  const Bags& bags = lookup.bags;
  if (lookup.is_field_aware()) return field_aware_values_backward(lookup, grad, grad_values);
  with_row_type(lookup.dtype, lookup.dim, [&](auto element, auto tag) {
    using T = decltype(element);
    using Tile = typename decltype(tag)::type;
    const auto kernel = lookup.pooling == Pooling::Pairs ? value_gradients<T, Tile, true>
                                                         : value_gradients<T, Tile, false>;
    parallel_for(bags.count, bags.per_task(lookup.dim), [&](int64_t begin, int64_t end) {
      kernel(lookup, grad, begin, end, static_cast<Acc<T>*>(grad_values));
    });
  });
}

std::vector<MergedBags> merge_for_sparse_backward(const Lookup& lookup) {
  // A field-aware row costs far more than a miss in a larger cache, so fewer of them may repeat.
  const int more_bits = lookup.is_field_aware() ? 3 : 0;
  std::vector<MergedBags> runs = plan_merges(lookup.bags, kSparseRunEntries << more_bits);
  parallel_for(runs.size(), 1, [&](int64_t i, int64_t) {
    runs[i].cache_bits += more_bits;
    runs[i].merge(lookup.bags);
  });
  return runs;
}

void lookup_sparse_backward(const Lookup& lookup, const Upstream& grad,
                            const std::vector<MergedBags>& runs, int64_t* rows,
                            const TableGradients& target) {
  std::vector<int64_t> starts(runs.size() + 1);
  for (size_t i = 0; i < runs.size(); ++i) starts[i + 1] = starts[i] + runs[i].slot_count;
  with_slot_kernel(lookup, [&](auto wide, auto kernel) {
    using A = decltype(wide);
    A* const weight = static_cast<A*>(target.weight);
    A* const linear = static_cast<A*>(target.linear);
    if (weight) prefer_huge_pages(weight, starts.back() * lookup.dim * sizeof(A));
    parallel_for(runs.size(), 1, [&](int64_t i, int64_t) {
      std::copy_n(runs[i].rows.get(), runs[i].slot_count, rows + starts[i]);
      kernel(lookup, grad, runs[i], weight ? weight + starts[i] * lookup.dim : nullptr,
             linear ? linear + starts[i] : nullptr);
    });
  });
}

// Each thread merges a run of bags. Then each adds all those sums into its own range of rows.
void lookup_dense_backward(const Lookup& lookup, const Upstream& grad,
                           const TableGradients& target) {
  const int64_t dim = lookup.dim, height = lookup.bags.table_rows, threads = thread_count();
  std::vector<MergedBags> runs =
      plan_merges(lookup.bags, ceil_div(kDenseRunElements, std::max<int64_t>(dim, 4)));
  with_slot_kernel(lookup, [&](auto wide, auto kernel) {
    using A = decltype(wide);
    A* const weight = static_cast<A*>(target.weight);
    A* const linear = static_cast<A*>(target.linear);
    if (weight) fill_zeros(weight, height * dim * sizeof(A));
    if (linear) fill_zeros(linear, height * sizeof(A));
    for (size_t done = 0; done < runs.size(); done += threads) {
      MergedBags* const wave = &runs[done];
      const int64_t count = std::min<int64_t>(threads, runs.size() - done);
      std::vector<std::unique_ptr<A[]>> weight_sums(count), linear_sums(count);
      parallel_for(count, 1, [&](int64_t i, int64_t) {
        wave[i].merge(lookup.bags);
        if (weight) weight_sums[i].reset(new A[wave[i].slot_count * dim]);
        if (linear) linear_sums[i].reset(new A[wave[i].slot_count]);
        kernel(lookup, grad, wave[i], weight_sums[i].get(), linear_sums[i].get());
      });
      parallel_for(height, ceil_div(height, count), [&](int64_t begin, int64_t end) {
        for (int64_t i = 0; i < count; ++i) {
          if (weight) add_slots(wave[i], weight_sums[i].get(), dim, begin, end, weight);
          if (linear) add_slots(wave[i], linear_sums[i].get(), 1, begin, end, linear);
        }
      });
      std::generate_n(wave, count, [] { return MergedBags{}; });
    }
  });
}

}  // namespace fastfm
