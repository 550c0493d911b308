#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "dtype.h"

namespace fastfm {
namespace {

constexpr int64_t kMaxSlicesPerThread = 6;

using Worker = void (*)(int64_t, int64_t, void*);
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, Worker, void*) = nullptr;
int32_t (*torch_get_num_threads)(uint32_t*) = nullptr;

// A forked child has the pool's state but not its threads, and would wait on them for ever.
bool forked = false;

struct Job {
  int64_t count, grain;
  const std::function<void(int64_t, int64_t)>& fn;
  std::atomic<int64_t> next{0};
  std::mutex failure_lock{};
  std::exception_ptr failure{};
  int64_t failed_at = 0;

  // Never throws: torch's pool would swallow the exception.
  void work() noexcept {
    for (int64_t begin; (begin = next.fetch_add(grain, std::memory_order_relaxed)) < count;) {
      try {
        fn(begin, std::min(begin + grain, count));
      } catch (...) {
        const std::lock_guard<std::mutex> lock(failure_lock);
        if (!failure || begin < failed_at) {
          failure = std::current_exception();
          failed_at = begin;
        }
        return;
      }
    }
  }
};

}  // namespace

void use_torch_threads(uintptr_t parallel_for, uintptr_t get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

int64_t thread_count() {
  uint32_t count = 1;
  if (torch_get_num_threads && !forked) torch_get_num_threads(&count);
  return count;
}

int64_t grain_for(int64_t count, int64_t least) {
  if (count < 2 * least) return count;
  const int64_t threads = thread_count();
  const int64_t rounds = std::clamp<int64_t>(count / least / threads / 4, 1, kMaxSlicesPerThread);
  return std::max(least, ceil_div(count, threads * rounds));
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& fn) {
  if (count <= 0) return;
  if (count <= grain) return fn(0, count);
  Job job{count, grain, fn};
  const int64_t workers = std::min(thread_count(), ceil_div(count, grain));
  if (workers > 1) {
    torch_parallel_for(
        0, workers, 1, [](int64_t, int64_t, void* job) { static_cast<Job*>(job)->work(); }, &job);
  }
  job.work();  // All of it with one worker; otherwise whatever the pool left undone.
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace fastfm
