#include "bags.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "dtype.h"
#include "memory.h"
#include "threads.h"

namespace fastfm {
namespace {

using std::to_string;

constexpr int64_t kIdsPerStep = 256;
constexpr int64_t kMaxTaskIds = 1 << 14;  // so that a RowReader stays in the cache

void check_never_falls(const char* name, const int64_t* values, int64_t count) {
  int64_t falls = 0;
  for (int64_t i = 1; i < count; ++i) falls += values[i] < values[i - 1];
  if (!falls) return;
  const int64_t* fall = std::is_sorted_until(values, values + count);
  throw std::invalid_argument(std::string(name) + " must not fall, but goes from " +
                              to_string(fall[-1]) + " to " + to_string(fall[0]) + " at position " +
                              to_string(fall - values));
}

// One unsigned comparison also catches negative ids.
inline bool outside(int64_t id, int64_t size) { return uint64_t(id) >= uint64_t(size); }

// Finds the id that `translate` saw but, to stay vectorised, did not stop at.
template <class Id>
[[noreturn]] void throw_bad_id(const Bags& bags, const Id* ids, int64_t first, int64_t last) {
  for (int64_t bag = first; bag < last; ++bag) {
    for (int64_t j = bags.start(bag); j < bags.start(bag + 1); ++j) {
      const int64_t field = bags.fields ? (bags.offsets ? bag : j) % bags.fields : 0;
      const int64_t* starts = bags.field_starts;
      const int64_t size = starts ? starts[field + 1] - starts[field] : bags.table_rows;
      if (!outside(ids[j], size)) continue;
      throw std::out_of_range(
          "id " + to_string(ids[j]) + " in " +
          (bags.fields ? "field " + to_string(field) : "bag " + to_string(bag)) +
          " is out of range: the " + (starts ? "field" : "table") + " has " + to_string(size) +
          " rows");
    }
  }
  throw std::runtime_error("ids changed while they were being read");
}

// rows = start + ids, for ids that share a range. Returns how many lie outside it.
template <class Id>
int64_t shift(const Id* ids, int64_t count, int64_t start, int64_t size, int64_t* __restrict rows) {
  int64_t bad = 0;
  for (int64_t j = 0; j < count; ++j) {
    const int64_t id = ids[j];
    bad += outside(id, size);
    rows[j] = uint64_t(start) + id;
  }
  return bad;
}

template <class Id>
void translate(const Bags& bags, int64_t first, int64_t last, int64_t* __restrict rows) {
  const Id* all_ids = static_cast<const Id*>(bags.ids);
  const int64_t begin = bags.start(first), count = bags.start(last) - begin;
  const Id* ids = all_ids + begin;
  const int64_t* starts = bags.field_starts;
  const int64_t fields = bags.fields;
  int64_t bad = 0;
  if (!starts) {
    bad = shift(ids, count, 0, bags.table_rows, rows);
  } else if (bags.offsets) {
    for (int64_t bag = first, f = first % fields; bag < last; ++bag) {
      const int64_t j = bags.offsets[bag] - begin, size = bags.offsets[bag + 1] - begin - j;
      bad += shift(ids + j, size, starts[f], starts[f + 1] - starts[f], rows + j);
      if (++f == fields) f = 0;
    }
  } else if (count) {
    for (int64_t j = 0, f = begin % fields; j < count; j += fields - f, f = 0) {
      const int64_t run = std::min(fields - f, count - j);
      for (int64_t i = 0; i < run; ++i) {
        const int64_t id = ids[j + i];
        bad += outside(id, starts[f + i + 1] - starts[f + i]);
        rows[j + i] = uint64_t(starts[f + i]) + id;
      }
    }
  }
  if (bad) throw_bad_id(bags, all_ids, first, last);
  if (bags.padding_row != kAbsent) std::replace(rows, rows + count, bags.padding_row, kAbsent);
}

}  // namespace

void Bags::check() const {
  if (offsets) {
    if (offsets[0] != 0 || offsets[count] != entries) {
      throw std::invalid_argument("offsets must run from 0 to the number of ids, " +
                                  to_string(entries) + ", but runs from " + to_string(offsets[0]) +
                                  " to " + to_string(offsets[count]));
    }
    check_never_falls("offsets", offsets, count + 1);
  }
  if (field_starts) {
    if (field_starts[0] < 0 || field_starts[fields] > table_rows) {
      throw std::invalid_argument("field_starts must lie within the table's " +
                                  to_string(table_rows) + " rows, but runs from " +
                                  to_string(field_starts[0]) + " to " +
                                  to_string(field_starts[fields]));
    }
    check_never_falls("field_starts", field_starts, fields + 1);
  }
}

int64_t Bags::first_bag_from(int64_t entry) const {
  return offsets ? std::lower_bound(offsets, offsets + count, entry) - offsets
                 : ceil_div(entry, size);
}

int64_t Bags::per_task(int64_t dim) const {
  const int64_t mean_size = count ? std::max<int64_t>(1, entries / count) : 1;
  const int64_t least = ceil_div(std::clamp<int64_t>((1 << 15) / dim, 128, 2048), mean_size);
  // Ragged tasks differ in size, so they are smaller, lest one thread be left with a long last one.
  const int64_t most = ceil_div(offsets ? kMaxTaskIds / 2 : kMaxTaskIds, mean_size);
  const int64_t grain = grain_for(count, least), threads = grain > most ? thread_count() : 0;
  return threads ? ceil_div(count, ceil_div(count, most * threads) * threads) : grain;
}

RowReader::RowReader(const Bags& bags, int64_t first, int64_t last)
    : bags_(bags),
      base_(bags.start(first)),
      last_bag_(last),
      bags_per_step_(ceil_div(kIdsPerStep * (last - first), bags.start(last) - base_ + 1)),
      next_bag_(first),
      ready_(base_),
      rows_(new int64_t[bags.start(last) - base_ + kLookahead]) {}

void RowReader::translate_more() {
  const int64_t stop = std::min(next_bag_ + bags_per_step_, last_bag_);
  (bags_.wide_ids ? translate<int64_t> : translate<int32_t>)(bags_, next_bag_, stop,
                                                             &rows_[ready_ - base_]);
  next_bag_ = stop;
  ready_ = bags_.start(stop);
  if (stop == last_bag_) {
    std::fill_n(&rows_[ready_ - base_], kLookahead, kAbsent);
    ready_ += kLookahead;
    return;
  }
  // The hardware's own prefetcher loses this stream among the table's rows.
  const int64_t id_bytes = bags_.wide_ids ? 8 : 4;
  const int64_t end = std::min(ready_ + kIdsPerStep, bags_.entries) * id_bytes;
  for (int64_t byte = ready_ * id_bytes; byte < end; byte += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(bags_.ids) + byte);
  }
}

}  // namespace fastfm
