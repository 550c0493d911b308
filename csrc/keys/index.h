// Numbers 64-bit keys in the order in which they first come. Arrow would build its table anew for
// each chunk of a file; this one lasts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <vector>

#include "hash.h"

namespace fastfm {

class KeyIndex {
 public:
  static constexpr int32_t kAbsent = -1;

  const std::vector<uint64_t>& keys() const { return keys_; }

  void find(const uint64_t* keys, int64_t count, int32_t* codes) const {
    for (int64_t i = 0; i < count; ++i) {
      prefetch(keys[std::min(i + kAhead, count - 1)]);
      codes[i] = slots_[place(keys[i])].code;
    }
  }

  void add(const uint64_t* keys, int64_t count, int32_t* codes) {
    for (int64_t i = 0; i < count; ++i) {
      prefetch(keys[std::min(i + kAhead, count - 1)]);
      const int32_t code = slots_[place(keys[i])].code;
      codes[i] = code == kAbsent ? insert(keys[i]) : code;
    }
  }

 private:
  static constexpr int64_t kAhead = 16;

  struct __attribute__((packed)) Slot {
    uint64_t key = 0;
    int32_t code = kAbsent;
  };

  size_t home(uint64_t key) const { return mix(key) & (slots_.size() - 1); }

  __attribute__((always_inline)) void prefetch(uint64_t key) const {
    __builtin_prefetch(&slots_[home(key)]);
  }

  // The key's slot, or the free one that it would take.
  size_t place(uint64_t key) const {
    size_t at = home(key);
    while (slots_[at].key != key && slots_[at].code != kAbsent) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  int32_t insert(uint64_t key) {
    if (keys_.size() == size_t(std::numeric_limits<int32_t>::max())) {
      throw std::length_error("there are more than 2^31 distinct values");
    }
    if (2 * keys_.size() >= slots_.size()) grow();
    const auto code = int32_t(keys_.size());
    keys_.push_back(key);
    slots_[place(key)] = {key, code};
    return code;
  }

  void grow() {
    slots_.assign(2 * slots_.size(), Slot{});
    for (size_t i = 0; i < keys_.size(); ++i) {
      prefetch(keys_[std::min<size_t>(i + kAhead, keys_.size() - 1)]);
      slots_[place(keys_[i])] = {keys_[i], int32_t(i)};
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);
  std::vector<uint64_t> keys_;
};

}  // namespace fastfm
