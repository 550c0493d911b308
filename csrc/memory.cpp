#include "memory.h"

#include <sys/mman.h>

#include <cstring>

#include "threads.h"

namespace fastfm {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kAlwaysMapped = 32 << 20;  // glibc's largest mmap threshold

void prefer_huge_pages([[maybe_unused]] void* buffer, int64_t bytes) {
  if (bytes < kAlwaysMapped) return;
#if defined(MADV_HUGEPAGE)
  const int64_t skip = -reinterpret_cast<uintptr_t>(buffer) % kHugePage;
  madvise(static_cast<char*>(buffer) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void fill_zeros(void* buffer, int64_t bytes) {
  prefer_huge_pages(buffer, bytes);
  parallel_for(bytes, 2 * kHugePage, [&](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(buffer) + begin, 0, end - begin);
  });
}

}  // namespace fastfm
