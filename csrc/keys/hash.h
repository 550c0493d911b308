// The key of a category. Model files hold these, so they may never change.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace fastfm {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// SplitMix64's finaliser, which is one to one.
inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

inline uint64_t hash_text(const uint8_t* text, int64_t size) {
  uint64_t state = mix(uint64_t(size) + 1);
  for (int64_t at = 0; at < size; at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, text + at, std::min<int64_t>(8, size - at));
    state = mix(state ^ word);
  }
  return state;
}

}  // namespace fastfm
