// Work runs on torch's own thread pool, since a second pool would fight it for the cores.
#pragma once

#include <cstdint>
#include <functional>

namespace fastfm {

// Takes the addresses of torch_parallel_for and torch_get_num_threads, from torch's stable C ABI.
void use_torch_threads(uintptr_t parallel_for, uintptr_t get_num_threads);

int64_t thread_count();

// A slice long enough to stream well, that still leaves each thread a few, and at least `least`.
int64_t grain_for(int64_t count, int64_t least);

// Calls fn(begin, end) on each slice of `grain` items of [0, count). Threads take slices as they
// come free, so results must not depend on which runs which. If slices throw, the first one's
// exception reaches the caller.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& fn);

}  // namespace fastfm
