// Runs parallel loops on the caller's thread pool, XLA's or torch's. Idle threads spin, so a second
// pool would compete with the first for cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "base/threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxsparse {

// The work of one thread in a parallel loop, given that thread's number.
using Worker = std::function<void(int64_t number)>;

// Describes a borrowed thread pool.
struct Pool {
  using Start = std::function<void(int64_t count, const Worker& worker)>;

  // Borrows a pool of `offered` threads, of which base/threads.h decides how many to use.
  Pool(int64_t offered, Start start) : threads(ThreadsToUse(offered)), start(std::move(start)) {}

  int64_t threads;
  // Tries to run workers 0 to count - 1, on any threads and at any time. It may skip some or throw.
  Start start;

  // Returns the same pool, limited to `wanted` threads but to no fewer than one.
  Pool AtMost(int64_t wanted) const {
    Pool limited = *this;
    limited.threads = std::clamp<int64_t>(wanted, 1, threads);
    return limited;
  }
};

// The least memory traffic that repays waking a thread, and handing out a task.
constexpr int64_t kBytesPerThread = 32 << 10;
constexpr int64_t kBytesPerChunk = 32 << 10;

// Returns how many tasks to make of work that touches `bytes` of memory. There are several for each
// thread, so that a thread that starts late can take fewer.
inline int64_t ChunkCount(const Pool& pool, int64_t bytes) {
  return pool.threads == 1 ? 1 : std::clamp<int64_t>(bytes / kBytesPerChunk, 1, 8 * pool.threads);
}

// Flushes subnormal numbers to zero on this thread while in scope, as XLA's threads do, because x86
// is slow on them. It must not be in scope while a pool starts threads, which would inherit the
// mode.
class NoSubnormals {
#if defined(__x86_64__)
 public:
  NoSubnormals() { _mm_setcsr(saved_ | 0x8040); }  // Flush-to-zero and denormals-are-zero.
  ~NoSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Calls task(i, worker) for i from 0 to count - 1 on the threads of `pool`, and returns when all
// have finished. `worker` is below pool.threads and differs between tasks that run at once, so it
// can index scratch memory. If tasks throw, the first exception is rethrown once no task is
// running.
//
// Each worker starts on a fixed share of the tasks, so that successive loops find their rows in the
// same core's cache, and then steals from the other shares. The calling thread works too, and waits
// only for tasks that have begun. A busy pool therefore delays nothing, even if its threads are all
// inside ParallelFor.
template <class Task>
void ParallelFor(const Pool& pool, int64_t count, const Task& task) {
  const int64_t workers = std::min(pool.threads, count);
  if (workers <= 1) {
    [[maybe_unused]] const NoSubnormals mode;
    for (int64_t i = 0; i < count; ++i) {
      const TaskTimer timer;
      task(i, 0);
    }
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  const auto shares = std::make_shared<std::vector<Share>>(workers);
  const auto begin = [=](int64_t owner) { return count * owner / workers; };
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  // A worker may start after this function has returned. It keeps `shares` alive and finds every
  // task claimed, so it never follows the dangling references to the other locals.
  const Worker worker = [=, &task, &failed, &failure](int64_t number) {
    [[maybe_unused]] const NoSubnormals mode;
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (number + turn) % workers, first = begin(owner), end = begin(owner + 1);
      Share& share = (*shares)[owner];
      for (int64_t i; (i = first + share.claimed.fetch_add(1, std::memory_order_relaxed)) < end;) {
        try {
          const TaskTimer timer;
          task(i, number);
        } catch (...) {
          if (!failed.exchange(true)) failure = std::current_exception();
        }
        share.done.fetch_add(1, std::memory_order_release);
      }
    }
  };
  try {
    pool.start(workers, worker);
  } catch (const std::exception&) {
    // The pool had no memory or no thread to spare, so the calling thread runs what is left.
  }
  worker(0);
  for (int64_t owner = 0; owner < workers; ++owner) {
    const int64_t size = begin(owner + 1) - begin(owner);
    while ((*shares)[owner].done.load(std::memory_order_acquire) < size) std::this_thread::yield();
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls f(begin, end) on disjoint ranges that cover 0 to `count`. `bytes` is the memory traffic of
// the whole loop, which decides how many threads of `pool` are worth waking.
template <class F>
void ForEachRange(const Pool& pool, int64_t count, int64_t bytes, const F& f) {
  const Pool workers = pool.AtMost(bytes / kBytesPerThread);
  const int64_t ranges = std::min(count, ChunkCount(workers, bytes));
  ParallelFor(workers, ranges,
              [&](int64_t i, int64_t) { f(count * i / ranges, count * (i + 1) / ranges); });
}

}  // namespace jaxsparse
