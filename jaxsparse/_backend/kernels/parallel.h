// A parallel loop on a borrowed thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace jaxsparse {

struct Pool {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Runs task(0) to task(count - 1). The caller takes tasks too and waits only for those that a
// helper has begun, so a pool that is busy, even with calls like this one, delays nothing.
template <class Task>
void ParallelFor(const Pool& pool, int64_t count, const Task& task) {
  struct Progress {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  const auto progress = std::make_shared<Progress>();
  // A helper that starts after this function has returned claims nothing, and never reads `task`.
  const auto work = [progress, count, task = &task] {
    for (int64_t i; (i = progress->claimed.fetch_add(1, std::memory_order_relaxed)) < count;) {
      (*task)(i);
      progress->done.fetch_add(1, std::memory_order_release);
    }
  };
  for (int64_t helper = 1; helper < std::min(pool.threads, count); ++helper) pool.schedule(work);
  work();
  while (progress->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
}

}  // namespace jaxsparse
