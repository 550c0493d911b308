// Gives the entries that hit the same row one slot, so that their gradients can be summed there.
#pragma once

#include <memory>
#include <vector>

#include "bags.h"

namespace fastfm {

// A run of bags that one thread merges on its own: no atomics, and the same sums every time.
//
// Rows are remembered in a small direct-mapped cache, which takes no branch and no time that
// depends on the ids. A row that was pushed out gets another slot, so `rows` may repeat a row.
struct MergedBags {
  static constexpr uint32_t kNoSlot = UINT32_MAX;  // for padding

  int64_t first = 0, last = 0;
  int cache_bits = 13;  // so that the cache stays near the core
  int64_t slot_count = 0;
  std::unique_ptr<int64_t[]> rows;    // for each slot
  std::unique_ptr<uint32_t[]> slots;  // for each entry from bags.start(first) on

  void merge(const Bags& bags);
};

// Splits the bags evenly among the threads, into runs of about `max_entries` or fewer.
std::vector<MergedBags> plan_merges(const Bags& bags, int64_t max_entries);

}  // namespace fastfm
