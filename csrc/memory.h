// Caches and pages, which cost these kernels more than their arithmetic does.
#pragma once

#include <cstdint>
#include <new>
#include <vector>

namespace fastfm {

constexpr int kCacheLine = 64;

// Integer arithmetic, so that the result may lie outside any array, as a prefetch's address may.
template <class T>
const T* offset_by(const T* base, int64_t elements) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(base) + elements * sizeof(T));
}

template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{kCacheLine};

  T* allocate(std::size_t count) {
    return static_cast<T*>(operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* memory, std::size_t) { operator delete(memory, kAlignment); }
};

// Starts on a cache line, since a vector stored across two costs double.
template <class T>
using AlignedVector = std::vector<T, LineAllocator<T>>;

// Asks for huge pages under a fresh buffer, if it is so large that malloc maps it anew each time.
void prefer_huge_pages(void* buffer, int64_t bytes);

void fill_zeros(void* buffer, int64_t bytes);

}  // namespace fastfm
