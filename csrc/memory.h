// Caches and pages, which cost these kernels more than their arithmetic does.
#pragma once

#include <cstdint>

namespace fastfm {

constexpr int kCacheLine = 64;

// Integer arithmetic, so that the result may lie outside any array, as a prefetch's address may.
template <class T>
const T* offset_by(const T* base, int64_t elements) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(base) + elements * sizeof(T));
}

// Asks for huge pages under a fresh buffer, if it is so large that malloc maps it anew each time.
void prefer_huge_pages(void* buffer, int64_t bytes);

void fill_zeros(void* buffer, int64_t bytes);

}  // namespace fastfm
