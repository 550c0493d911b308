#include "field_aware.h"

#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kMinTaskElements = 1 << 15, kMaxTaskSamples = 1024;

template <class T>
FASTFM_INLINE inline void prefetch_row(const T* row, int64_t width) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  for (int64_t column = 0; column < width; column += kLine) {
    __builtin_prefetch(offset_by(row, column), 0, 2);
  }
}

// One sample at a time. Padding becomes a row of zeros, so that no loop over pairs branches.
template <class T>
class Sample {
 public:
  using A = Acc<T>;

  explicit Sample(const Lookup& lookup)
      : fields(lookup.bags.size),
        dim(lookup.dim / fields),
        pairs(fields * (fields - 1) / 2),
        terms(lookup),
        rows(fields),
        values(fields),
        zeros_(lookup.bags.padding_row == kAbsent ? 0 : lookup.dim) {}

  // index_of(i) is field i's row in the table.
  template <class Fn>
  FASTFM_INLINE void read(int64_t bag, const Fn& index_of) {
    for (int64_t i = 0; i < fields; ++i) {
      const int64_t index = index_of(i);
      rows[i] = index == kAbsent ? zeros_.data() : terms.row(index);
      values[i] = index == kAbsent ? 0 : terms.value(bag * fields + i);
    }
  }

  FASTFM_INLINE void prefetch(int64_t index) const {
    if (!terms.lookahead || index == kAbsent) return;
    prefetch_row(terms.row(index), fields * dim);
    if (terms.linear) __builtin_prefetch(terms.linear_row(index));
  }

  // The place of the pair (i, i + 1) among all pairs.
  int64_t first_pair(int64_t i) const { return i * (2 * fields - i - 1) / 2; }

  // out[j] = <row_i[j], row_j[i]> for each j > i. It may write a vector past the last.
  template <class Tile>
  FASTFM_INLINE void dots(int64_t i, A* out) const {
    constexpr int kLanes = Tile::kLanes;
    const T* const* const row = rows.data();
    const int64_t width = dim, end = fields;
    for (int64_t column = 0; column < width; column += Tile::kWidth) {
      const Tile tile(column, width);
      const auto product = [&](int64_t j) FASTFM_INLINE {
        return tile.fold(tile.load(row[i] + j * width) * tile.load(row[j] + i * width));
      };
      for (int64_t j = i + 1; j < end; j += kLanes) {
        const auto sums = sum_each<A, kLanes>(j, end, product);
        store<kLanes>(out + j, column ? sums + load<kLanes>(out + j) : sums);
      }
    }
  }

  // The sum over j > i of value_j <row_i[j], row_j[i]>, which needs one sum across lanes, not many.
  template <class Tile>
  FASTFM_INLINE A weighted_dots(int64_t i) const {
    const T* const* const row = rows.data();
    A total = 0;
    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      typename Tile::Values sums{};
      for (int64_t j = i + 1; j < fields; ++j) {
        sums = sums + tile.load(row[i] + j * dim) * tile.load(row[j] + i * dim) * values[j];
      }
      total += tile.sum(sums);
    }
    return total;
  }

  // out[j] = factor * value_j * the gradient of the product of i and j, and 0 for j = i.
  FASTFM_INLINE void scales(const Lookup& lookup, const Upstream& grad, int64_t bag, int64_t i,
                            A factor, A* __restrict out) const {
    const T* const upstream = static_cast<const T*>(grad.out);
    if (lookup.pooling == Pooling::FieldSum) {
      const A scale = factor * load_one(upstream + bag);
      for (int64_t j = 0; j < fields; ++j) out[j] = scale * values[j];
    } else {
      for (int64_t j = 0, pair = bag * pairs + i - 1; j < i; pair += fields - 2 - j++) {
        out[j] = factor * load_one(upstream + pair) * values[j];
      }
      const T* const own = upstream + bag * pairs + first_pair(i);
      for (int64_t j = i + 1; j < fields; ++j) {
        out[j] = factor * load_one(own + (j - i - 1)) * values[j];
      }
    }
    out[i] = 0;
  }

  const int64_t fields, dim, pairs;
  const Terms<T> terms;
  std::vector<const T*> rows;
  std::vector<A> values;

 private:
  const std::vector<T> zeros_;
};

// Calls fn(bag, its rows, the next bag's rows) for each bag, with `sample` set to it.
template <class T, class Fn>
FASTFM_INLINE inline void each_sample(const Bags& bags, int64_t first, int64_t last,
                                      Sample<T>& sample, const Fn& fn) {
  RowReader reader(bags, first, last);
  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t* const rows = reader.read(bags.start(bag), bags.start(std::min(bag + 2, last)));
    sample.read(bag, [&](int64_t i) { return rows[i]; });
    fn(bag, rows, bag + 1 < last ? rows + bags.size : rows);
  }
}

template <class T, class Tile>
void products(const Lookup& lookup, int64_t first_bag, int64_t last_bag, T* out, T* first) {
  using A = Acc<T>;
  Sample<T> sample(lookup);
  const int64_t fields = sample.fields;
  std::vector<A> dots(fields + Tile::kLanes);
  each_sample(lookup.bags, first_bag, last_bag, sample, [&](int64_t bag, auto rows, auto next) {
    const A* const values = sample.values.data();
    A total = 0, linear_sum = 0;
    for (int64_t i = 0; i < fields; ++i) {
      sample.prefetch(next[i]);
      if (first && rows[i] != kAbsent) {
        linear_sum += load_one(sample.terms.linear_row(rows[i])) * values[i];
      }
      if (lookup.pooling == Pooling::FieldSum) {
        if (i + 1 < fields) total += values[i] * sample.template weighted_dots<Tile>(i);
        continue;
      }
      sample.template dots<Tile>(i, dots.data());
      T* __restrict const own = out + bag * sample.pairs + sample.first_pair(i);
      for (int64_t j = i + 1; j < fields; ++j) {
        store_one(own + (j - i - 1), dots[j] * (values[i] * values[j]));
      }
    }
    if (lookup.pooling == Pooling::FieldSum) store_one(out + bag, total);
    if (first) store_one(first + bag, linear_sum);
  });
}

template <class T, class Tile>
void value_gradients(const Lookup& lookup, const Upstream& grad, int64_t first_bag,
                     int64_t last_bag, Acc<T>* target) {
  using A = Acc<T>;
  Sample<T> sample(lookup);
  const int64_t fields = sample.fields;
  std::vector<A> dots(fields * fields + Tile::kLanes), scales(fields);
  each_sample(lookup.bags, first_bag, last_bag, sample, [&](int64_t bag, auto rows, auto next) {
    for (int64_t i = 0; i < fields; ++i) {
      sample.prefetch(next[i]);
      sample.template dots<Tile>(i, &dots[i * fields]);
      sample.scales(lookup, grad, bag, i, 1, scales.data());
      A sum = 0;
      for (int64_t j = 0; j < i; ++j) sum += scales[j] * dots[j * fields + i];
      for (int64_t j = i + 1; j < fields; ++j) sum += scales[j] * dots[i * fields + j];
      if (grad.first && rows[i] != kAbsent) {
        sum += grad.first_of<T>(bag) * load_one(sample.terms.linear_row(rows[i]));
      }
      target[bag * fields + i] = rows[i] == kAbsent ? 0 : sum;
    }
  });
}

template <class T, class Tile>
void slot_gradients(const Lookup& lookup, const Upstream& grad, const MergedBags& run,
                    Acc<T>* weight, Acc<T>* linear) {
  using A = Acc<T>;
  Sample<T> sample(lookup);
  const int64_t fields = sample.fields, dim = sample.dim, width = lookup.dim;
  std::vector<A> all_scales(fields);
  const auto row_of = [&](int64_t slot) {
    return slot == MergedBags::kNoSlot ? kAbsent : run.rows[slot];
  };
  if (linear) std::fill_n(linear, run.slot_count, 0);

  const uint32_t* slots = run.slots.get();
  for (int64_t bag = run.first, ready = 0; bag < run.last; ++bag, slots += fields) {
    sample.read(bag, [&](int64_t i) { return row_of(slots[i]); });
    const T* const* const rows = sample.rows.data();
    const A* const scales = all_scales.data();
    for (int64_t i = 0; i < fields; ++i) {
      const int64_t slot = slots[i], next = slots[bag + 1 < run.last ? i + fields : i];
      if (weight && next != slot && next != MergedBags::kNoSlot) {
        sample.prefetch(run.rows[next]);
        prefetch_row(weight + next * width, width);
      }
      if (slot == MergedBags::kNoSlot) continue;
      if (linear) linear[slot] += grad.first_of<T>(bag) * sample.values[i];
      if (!weight) continue;
      A* const sums = weight + slot * width;
      // Slots are numbered as they are first met.
      if (slot == ready) std::fill_n(weight + ready++ * width, width, 0);
      sample.scales(lookup, grad, bag, i, sample.values[i], all_scales.data());
      for (int64_t column = 0; column < dim; column += Tile::kWidth) {
        const Tile tile(column, dim);
        const auto add = [&](int64_t begin, int64_t end) FASTFM_INLINE {
          for (int64_t j = begin; j < end; ++j) {
            auto sum = tile.load(sums + j * dim);
            sum.add_product(tile.own_columns(tile.load(rows[j] + i * dim)), scales[j]);
            tile.store(sums + j * dim, sum);
          }
        };
        add(0, i);
        add(i + 1, fields);
      }
    }
  }
}

// Calls fn(T{}, TypeTag<Tile>) for one field's vector.
template <class Fn>
void with_vector_type(const Lookup& lookup, Fn fn) {
  with_dtype(lookup.dtype, [&](auto element) {
    with_tile<Acc<decltype(element)>, 2>(lookup.dim / lookup.bags.size,
                                         [&](auto tile) { fn(element, tile); });
  });
}

template <class Fn>
void over_samples(const Lookup& lookup, Fn fn) {
  const int64_t work = lookup.bags.size * lookup.dim, least = ceil_div(kMinTaskElements, work);
  const int64_t grain = std::min(grain_for(lookup.bags.count, least), kMaxTaskSamples);
  parallel_for(lookup.bags.count, grain, [&](int64_t begin, int64_t end) {
    with_vector_type(lookup, [&](auto element, auto tag) { fn(element, tag, begin, end); });
  });
}

}  // namespace

void field_aware_forward(const Lookup& lookup, void* out, void* first) {
  over_samples(lookup, [&](auto element, auto tag, int64_t begin, int64_t end) {
    using T = decltype(element);
    products<T, typename decltype(tag)::type>(lookup, begin, end, static_cast<T*>(out),
                                              static_cast<T*>(first));
  });
}

void field_aware_values_backward(const Lookup& lookup, const Upstream& grad, void* grad_values) {
  over_samples(lookup, [&](auto element, auto tag, int64_t begin, int64_t end) {
    using T = decltype(element);
    value_gradients<T, typename decltype(tag)::type>(lookup, grad, begin, end,
                                                     static_cast<Acc<T>*>(grad_values));
  });
}

template <class A>
void field_aware_slot_gradients(Lookup lookup, Upstream grad, const MergedBags& run, A* weight,
                                A* linear) {
  with_vector_type(lookup, [&](auto element, auto tag) {
    using T = decltype(element);
    if constexpr (std::is_same_v<A, Acc<T>>) {
      slot_gradients<T, typename decltype(tag)::type>(lookup, grad, run, weight, linear);
    }
  });
}

template void field_aware_slot_gradients(Lookup, Upstream, const MergedBags&, float*, float*);
template void field_aware_slot_gradients(Lookup, Upstream, const MergedBags&, double*, double*);

}  // namespace fastfm
