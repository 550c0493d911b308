// Fetches the memory that the next block of work needs, a little at a time during this one. A
// kernel that passes over a block several times would otherwise leave the memory idle after the
// first.
#pragma once

#include <algorithm>

#include "memory.h"
#include "simd.h"

namespace fastfm {

class Lookahead {
 public:
  static constexpr int kMaxRanges = 5;

  // Forgets all ranges. Those added next will be fetched over this many steps.
  void plan(int64_t steps) {
    steps_ = steps;
    count_ = 0;
  }

  // Rows [begin, end) of a tensor, which may be absent.
  template <class T>
  void add(const T* tensor, int64_t begin, int64_t end, int64_t row_size) {
    if (!tensor || begin >= end || count_ == kMaxRanges) return;
    const int64_t lines = ceil_div((end - begin) * row_size * sizeof(T), kCacheLine);
    ranges_[count_++] = {reinterpret_cast<const char*>(tensor + begin * row_size), lines,
                         ceil_div(lines, steps_)};
  }

  FASTFM_INLINE void step() {
    for (int r = 0; r < count_; ++r) {
      Range& range = ranges_[r];
      const int64_t lines = std::min(range.lines_left, range.lines_per_step);
      for (int64_t l = 0; l < lines; ++l) __builtin_prefetch(offset_by(range.next, l * kCacheLine));
      range.next = offset_by(range.next, lines * kCacheLine);
      range.lines_left -= lines;
    }
  }

 private:
  struct Range {
    const char* next;
    int64_t lines_left, lines_per_step;
  };

  Range ranges_[kMaxRanges];
  int count_ = 0;
  int64_t steps_ = 1;
};

}  // namespace fastfm
