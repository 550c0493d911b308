#include "field_aware.h"

#include <utility>

#include "field_sample.h"
#include "threads.h"

namespace fastfm {
namespace {

constexpr int64_t kMinTaskElements = 1 << 15, kMaxTaskSamples = 1024;

// Calls fn(bag, its rows in the table) for each bag, with `sample` set to it.
template <class T, class Fn>
FASTFM_INLINE inline void each_sample(const Bags& bags, int64_t first, int64_t last,
                                      FieldSample<T>& sample, const Fn& fn) {
  RowReader reader(bags, first, last);
  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t* const rows = reader.read(bags.start(bag), bags.start(std::min(bag + 2, last)));
    const int64_t ahead = bag + 1 < last ? bags.size : 0;
    sample.read(bag, ahead, [&](int64_t i) { return rows[i]; });
    if (sample.terms.linear) {
      for (int64_t i = 0; i < ahead; ++i) sample.fetch(sample.terms.linear_row(rows[ahead + i]));
    }
    fn(bag, rows);
  }
}

template <class T, class Tile>
void products(const Lookup& lookup, int64_t first_bag, int64_t last_bag, T* out, T* first) {
  using A = Acc<T>;
  FieldSample<T> sample(lookup);
  const int64_t fields = sample.fields;
  const A* const values = sample.values.data();
  std::vector<A> dots(fields + Tile::kLanes);
  each_sample(lookup.bags, first_bag, last_bag, sample, [&](int64_t bag, const int64_t* rows) {
    if (lookup.pooling == Pooling::FieldSum) {
      const auto by_squares = [&](auto squares) { store_one(out + bag, squares.sum(sample)); };
      if (!with_squares(sample, by_squares)) store_one(out + bag, sample.template sum<Tile>());
    } else {
      for (int64_t i = 0; i + 1 < fields; ++i) {
        sample.template dots<Tile>(i, dots.data());
        T* __restrict const own = out + bag * sample.pairs + sample.first_pair(i);
        for (int64_t j = i + 1; j < fields; ++j) {
          store_one(own + (j - i - 1), dots[j] * (values[i] * values[j]));
        }
      }
    }
    if (!first) return;
    A linear_sum = 0;
    for (int64_t i = 0; i < fields; ++i) {
      if (rows[i] != kAbsent) linear_sum += load_one(sample.terms.linear_row(rows[i])) * values[i];
    }
    store_one(first + bag, linear_sum);
  });
}

template <class T, class Tile>
void value_gradients(const Lookup& lookup, const Upstream& grad, int64_t first_bag,
                     int64_t last_bag, Acc<T>* target) {
  using A = Acc<T>;
  FieldSample<T> sample(lookup);
  const int64_t fields = sample.fields;
  std::vector<A> dots(fields * fields + Tile::kLanes), scales(fields);
  each_sample(lookup.bags, first_bag, last_bag, sample, [&](int64_t bag, const int64_t* rows) {
    for (int64_t i = 0; i < fields; ++i) {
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
  constexpr int64_t kNoSlot = MergedBags::kNoSlot;
  FieldSample<T> sample(lookup);
  const int64_t fields = sample.fields, width = lookup.dim;
  std::vector<A> scales(fields), unwanted(width);
  std::vector<A*> targets(fields), next_targets(fields);
  if (linear) std::fill_n(linear, run.slot_count, 0);

  const uint32_t* slots = run.slots.get();
  const auto target_of = [&](int64_t i) {
    return slots[i] == kNoSlot ? unwanted.data() : weight + slots[i] * width;
  };
  for (int64_t bag = run.first, ready = 0; bag < run.last; ++bag, slots += fields) {
    const int64_t ahead = bag + 1 < run.last ? fields : 0;
    sample.read(bag, ahead,
                [&](int64_t i) { return slots[i] == kNoSlot ? kAbsent : run.rows[slots[i]]; });
    for (int64_t i = 0; linear && i < fields; ++i) {
      if (slots[i] != kNoSlot) linear[slots[i]] += grad.first_of<T>(bag) * sample.values[i];
    }
    if (!weight) continue;
    int64_t met = ready;  // Slots are numbered as they are first met.
    for (int64_t i = 0; i < fields; ++i) {
      met += slots[i] == met;
      targets[i] = target_of(i);
      next_targets[i] = target_of(ahead + i);
      sample.fetch(next_targets[i] + width - 1);
    }
    std::fill(weight + std::exchange(ready, met) * width, weight + met * width, 0);

    const auto by_squares = [&](auto squares) {
      const A upstream = load_one(static_cast<const T*>(grad.out) + bag);
      squares.add_gradients(sample, upstream, targets.data(), next_targets.data());
    };
    if (lookup.pooling == Pooling::FieldSum && with_squares(sample, by_squares)) continue;
    for (int64_t i = 0; i < fields; ++i) {
      sample.scales(lookup, grad, bag, i, sample.values[i], scales.data());
      sample.template add_partners<Tile>(i, scales.data(), targets[i], next_targets[i]);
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
