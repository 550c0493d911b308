#include "merge.h"

#include <algorithm>
#include <stdexcept>

#include "dtype.h"
#include "threads.h"

namespace fastfm {
namespace {

constexpr int64_t kStep = 256;
constexpr int64_t kMinEntriesPerThread = 2048;
// Summing a hot row in runs keeps its rounding error small.
constexpr int64_t kMaxBagsPerRun = 1 << 13;

}  // namespace

void MergedBags::merge(const Bags& bags) {
  const int64_t entries = bags.start(last) - bags.start(first);
  const int slot_bits = bit_width(entries);
  if (entries >= kNoSlot || slot_bits + bit_width(bags.table_rows) > 64) {
    throw std::invalid_argument("a bag must hold under 2^32 - 1 ids, and under 2^62 / V");
  }
  rows.reset(new int64_t[entries + 1]);
  slots.reset(new uint32_t[entries]);

  const int bits = std::min(cache_bits, slot_bits + 1);
  // A word is (row + 1) << slot_bits | slot, or 0 while empty.
  std::vector<uint64_t> cache(size_t(1) << bits);
  uint64_t* __restrict const remembered = cache.data();
  int64_t* __restrict const slot_rows = rows.get();
  uint32_t* __restrict slot = slots.get();
  uint64_t count = 0;

  RowReader reader(bags, first, last);
  for (int64_t begin = bags.start(first), end = begin + entries; begin < end; begin += kStep) {
    const int64_t size = std::min(kStep, end - begin);
    const int64_t* __restrict const row_of = reader.read(begin, begin + size);
    for (int64_t j = 0; j < size; ++j) {
      const uint64_t row = row_of[j];
      if (__builtin_expect(row == uint64_t(kAbsent), 0)) {
        slot[j] = kNoSlot;
        continue;
      }
      uint64_t& place = remembered[row * 0x9e3779b97f4a7c15 >> (64 - bits)];
      // Below `count` only if the word holds this row.
      const uint64_t tag = (row + 1) << slot_bits, found = place - tag;
      const uint64_t number = std::min(found, count);
      slot_rows[count] = row;
      place = tag + number;
      slot[j] = number;
      count += found >= count;
    }
    slot += size;
  }
  slot_count = count;
}

std::vector<MergedBags> plan_merges(const Bags& bags, int64_t max_entries) {
  if (!bags.entries) return {};
  const int64_t threads =
      std::clamp<int64_t>(bags.entries / kMinEntriesPerThread, 1, thread_count());
  const int64_t least = std::max(ceil_div(bags.entries, max_entries), bags.count / kMaxBagsPerRun);
  const int64_t count = ceil_div(least, threads) * threads;
  std::vector<MergedBags> runs(count);
  for (int64_t i = 0; i < count; ++i) {
    runs[i].first = i ? runs[i - 1].last : 0;
    runs[i].last = bags.first_bag_from(bags.entries * (i + 1) / count);
  }
  return runs;
}

}  // namespace fastfm
