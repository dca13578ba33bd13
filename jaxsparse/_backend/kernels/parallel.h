// A parallel loop on a borrowed thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

namespace jaxsparse {

using Worker = std::function<void(int64_t number)>;

struct Pool {
  int64_t threads = 1;
  // Runs worker(0) before it returns, and workers 1 to count - 1 on other threads at any time.
  std::function<void(int64_t count, const Worker& worker)> start;
};

// Runs task(0) to task(count - 1). Each worker begins with a share of its own, so that successive
// loops find their rows in the same core's cache, and then helps with the others. The caller waits
// only for tasks that have begun, so a pool that is busy, even with calls like this, delays
// nothing.
template <class Task>
void ParallelFor(const Pool& pool, int64_t count, const Task& task) {
  const int64_t workers = std::min(pool.threads, count);
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  const auto shares = std::make_shared<std::vector<Share>>(workers);
  const auto begin = [=](int64_t owner) { return count * owner / workers; };
  // A worker that starts after this function has returned claims nothing, and never reads `task`.
  pool.start(workers, [=, task = &task](int64_t number) {
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (number + turn) % workers, first = begin(owner), end = begin(owner + 1);
      Share& share = (*shares)[owner];
      for (int64_t i; (i = first + share.claimed.fetch_add(1, std::memory_order_relaxed)) < end;) {
        (*task)(i);
        share.done.fetch_add(1, std::memory_order_release);
      }
    }
  });
  for (int64_t owner = 0; owner < workers; ++owner) {
    const int64_t size = begin(owner + 1) - begin(owner);
    while ((*shares)[owner].done.load(std::memory_order_acquire) < size) std::this_thread::yield();
  }
}

}  // namespace jaxsparse
