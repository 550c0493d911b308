#include "row_merge.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kEntriesPerPart = 2048;
constexpr int kMaxPartBits = 9;
constexpr int64_t kMinTaskEntries = 8192;
constexpr int64_t kEntriesAhead = 80;
constexpr uint32_t kEmpty = UINT32_MAX;

// `bits` bits of the row's hash, after the first `skipped`.
uint64_t hash_bits(int64_t row, int skipped, int bits) {
  return (uint64_t(row) * 0x9e3779b97f4a7c15 << skipped) >> 1 >> (63 - bits);
}

}  // namespace

RowMerge::RowMerge(const int64_t* entry_rows, int64_t entries, int64_t table_rows)
    : part_bits_(std::min(kMaxPartBits, bit_width(entries / kEntriesPerPart))),
      first_entry_(parts() + 1),
      first_row_(parts() + 1) {
  if (entries >= kEmpty) throw std::invalid_argument("a gradient must have under 2^32 - 1 entries");
  places_.reset(new uint32_t[entries]);
  numbers_.reset(new uint32_t[entries]);
  rows_.reset(new int64_t[entries]);
  split(entry_rows, entries, table_rows);
  parallel_for(parts(), grain_for(parts(), 2), [&](int64_t begin, int64_t end) {
    std::vector<uint32_t> table;
    for (int64_t part = begin; part < end; ++part) first_row_[part + 1] = number_rows(part, table);
  });
  std::partial_sum(first_row_.begin(), first_row_.end(), first_row_.begin());
}

// A counting sort by part, which keeps the entries' order within each.
void RowMerge::split(const int64_t* entry_rows, int64_t entries, int64_t table_rows) {
  const int64_t grain = std::max(kMinTaskEntries, ceil_div(entries, thread_count()));
  const int bits = part_bits_;
  std::vector<std::vector<uint32_t>> cursors(ceil_div(entries, grain));
  parallel_for(entries, grain, [&](int64_t begin, int64_t end) {
    std::vector<uint32_t>& counts = cursors[begin / grain];
    counts.resize(parts());
    for (int64_t i = begin; i < end; ++i) {
      if (__builtin_expect(uint64_t(entry_rows[i]) >= uint64_t(table_rows), 0)) {
        throw std::out_of_range("a sparse gradient has row " + std::to_string(entry_rows[i]) +
                                ", but its parameter has " + std::to_string(table_rows) + " rows");
      }
      ++counts[hash_bits(entry_rows[i], 0, bits)];
    }
  });
  for (int64_t part = 0, total = 0; part < parts(); ++part) {
    for (std::vector<uint32_t>& cursor : cursors) total += std::exchange(cursor[part], total);
    first_entry_[part + 1] = total;
  }
  parallel_for(entries, grain, [&](int64_t begin, int64_t end) {
    uint32_t* __restrict const cursor = cursors[begin / grain].data();
    uint32_t* __restrict const places = places_.get();
    int64_t* __restrict const rows = rows_.get();
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = entry_rows[i], at = cursor[hash_bits(row, 0, bits)]++;
      rows[at] = row;
      places[at] = i;
    }
  });
}

// Numbers the part's rows as they are first met, and returns how many there are.
int64_t RowMerge::number_rows(int64_t part, std::vector<uint32_t>& table) {
  const int64_t first = first_entry_[part], entries = first_entry_[part + 1] - first;
  const int skipped = part_bits_, bits = bit_width(entries) + 1;
  const uint64_t mask = (uint64_t(1) << bits) - 1;
  table.assign(mask + 1, kEmpty);
  uint32_t* __restrict const known = table.data();
  uint32_t* __restrict const numbers = numbers_.get() + first;
  int64_t* __restrict const rows = rows_.get() + first;
  uint32_t count = 0;
  for (int64_t i = 0; i < entries; ++i) {
    // The row goes where a new one would, so an empty place matches it: only collisions branch.
    const int64_t row = rows[count] = rows[i];
    uint64_t place = hash_bits(row, skipped, bits);
    uint32_t number;
    while (rows[number = std::min(known[place], count)] != row) place = (place + 1) & mask;
    numbers[i] = known[place] = number;
    count += number == count;
  }
  return count;
}

void RowMerge::list_rows(int64_t* rows) const {
  for (int64_t part = 0; part < parts(); ++part) {
    std::copy_n(rows_.get() + first_entry_[part], first_row_[part + 1] - first_row_[part],
                rows + first_row_[part]);
  }
}

void RowMerge::number_entries(int64_t* numbers) const {
  for (int64_t part = 0; part < parts(); ++part) {
    for (int64_t i = first_entry_[part]; i < first_entry_[part + 1]; ++i) {
      numbers[places_[i]] = first_row_[part] + numbers_[i];
    }
  }
}

void RowMerge::sum(DType dtype, const void* values, int64_t dim, void* sums) const {
  if (dim == 0) return;
  with_wide_dtype(dtype, [&](auto element) {
    using A = decltype(element);
    with_tile<A>(dim, [&](auto tag) {
      using Tile = typename decltype(tag)::type;
      parallel_for(parts(), grain_for(parts(), 2), [&](int64_t begin, int64_t end) {
        const uint32_t *const places = places_.get(), *const numbers = numbers_.get();
        const A* const source = static_cast<const A*>(values);
        const int64_t width = dim, last = first_entry_[end] - 1;
        for (int64_t part = begin; part < end; ++part) {
          A* const target = static_cast<A*>(sums) + first_row_[part] * width;
          std::fill_n(target, (first_row_[part + 1] - first_row_[part]) * width, A(0));
          for (int64_t i = first_entry_[part], stop = first_entry_[part + 1]; i < stop; ++i) {
            const A* const ahead = source + places[std::min(i + kEntriesAhead, last)] * width;
            A* const total = target + numbers[i] * width;
            for (int64_t column = 0; column < width; column += Tile::kWidth) {
              const Tile tile(column, width);
              tile.prefetch(ahead);
              const auto value = tile.own_columns(tile.load(source + places[i] * width));
              tile.store(total, tile.load(total) + value);
            }
          }
        }
      });
    });
  });
}

RowMerge::Located RowMerge::locate(DType dtype, const void* values, int64_t dim) const {
  Located located;
  located.sums.resize(row_count());
  located.memory.resize(parts());
  with_wide_dtype(dtype, [&](auto element) {
    using A = decltype(element);
    const auto entry = [&](int64_t i) { return static_cast<const A*>(values) + places_[i] * dim; };
    parallel_for(parts(), 1, [&](int64_t part, int64_t) {
      const void** const sums = located.sums.data() + first_row_[part];
      std::vector<int64_t> repeats;
      for (int64_t i = first_entry_[part]; i < first_entry_[part + 1]; ++i) {
        if (sums[numbers_[i]])
          repeats.push_back(i);
        else
          sums[numbers_[i]] = entry(i);
      }
      const int64_t count = repeats.size(), rows = first_row_[part + 1] - first_row_[part];
      located.memory[part].reset(new std::byte[std::min(count, rows) * dim * sizeof(A)]);
      A* unused = reinterpret_cast<A*>(located.memory[part].get());
      std::vector<A*> totals(rows);
      for (int64_t r = 0; r < count; ++r) {
        const int64_t number = numbers_[repeats[r]], later = repeats[std::min(r + 2, count - 1)];
        if (!totals[number]) totals[number] = std::exchange(unused, unused + dim);
        const A* const before = static_cast<const A*>(std::exchange(sums[number], totals[number]));
        const A *const added = entry(repeats[r]), *const next = entry(later);
        for (int64_t k = 0; k < dim; k += kCacheLine / sizeof(A)) {
          __builtin_prefetch(next + k);
          __builtin_prefetch(static_cast<const A*>(sums[numbers_[later]]) + k);
        }
        std::transform(before, before + dim, added, totals[number], std::plus<A>());
      }
    });
  });
  return located;
}

}  // namespace fastfm
