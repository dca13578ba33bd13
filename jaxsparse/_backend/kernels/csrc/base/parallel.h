// A parallel loop on the caller's own thread pool, XLA's or torch's. A pool of ours would spin
// against that one.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxsparse {

using Worker = std::function<void(int64_t number)>;

struct Pool {
  int64_t threads = 1;
  // Tries to run workers 0 to count - 1, on any threads and at any time. It may fail to.
  std::function<void(int64_t count, const Worker& worker)> start;

  Pool AtMost(int64_t wanted) const { return {std::clamp<int64_t>(wanted, 1, threads), start}; }
};

// Below these amounts of memory traffic, waking a thread or handing out a task costs more than it
// saves.
constexpr int64_t kBytesPerThread = 32 << 10;
constexpr int64_t kBytesPerChunk = 32 << 10;

// How many tasks to cut work into: several a thread, so that one that starts late does fewer.
inline int64_t ChunkCount(const Pool& pool, int64_t bytes) {
  return pool.threads == 1 ? 1 : std::clamp<int64_t>(bytes / kBytesPerChunk, 1, 8 * pool.threads);
}

// Takes subnormal numbers for zero while it lives, as XLA's threads do: x86 is slow on them.
// It must not live while a pool starts threads, which would inherit the mode.
class NoSubnormals {
#if defined(__x86_64__)
 public:
  NoSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~NoSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Runs task(i, worker) for i from 0 to count - 1, where `worker` is below pool.threads and is the
// same for no two tasks that run at once. If tasks throw, the first exception is thrown here, once
// all have ended.
//
// Each worker begins with a share of its own, so that successive loops find their rows in the same
// core's cache, and then helps with the others. The caller waits only for tasks that have begun,
// so a pool that is busy, even with calls like this, delays nothing.
template <class Task>
void ParallelFor(const Pool& pool, int64_t count, const Task& task) {
  const int64_t workers = std::min(pool.threads, count);
  if (workers <= 1) {
    [[maybe_unused]] const NoSubnormals mode;
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  const auto shares = std::make_shared<std::vector<Share>>(workers);
  const auto begin = [=](int64_t owner) { return count * owner / workers; };
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  // A worker that starts after this function has returned claims nothing, and so never follows the
  // references to its locals.
  const Worker worker = [=, &task, &failed, &failure](int64_t number) {
    [[maybe_unused]] const NoSubnormals mode;
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (number + turn) % workers, first = begin(owner), end = begin(owner + 1);
      Share& share = (*shares)[owner];
      for (int64_t i; (i = first + share.claimed.fetch_add(1, std::memory_order_relaxed)) < end;) {
        try {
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
    // There was no memory or no thread to spare. The tasks that are left run below.
  }
  worker(0);
  for (int64_t owner = 0; owner < workers; ++owner) {
    const int64_t size = begin(owner + 1) - begin(owner);
    while ((*shares)[owner].done.load(std::memory_order_acquire) < size) std::this_thread::yield();
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls f(begin, end) on stretches of 0 to count, in parallel if reading `bytes` repays it.
template <class F>
void ForEachStretch(const Pool& pool, int64_t count, int64_t bytes, const F& f) {
  const Pool workers = pool.AtMost(bytes / kBytesPerThread);
  const int64_t stretches = std::min(count, ChunkCount(workers, bytes));
  ParallelFor(workers, stretches,
              [&](int64_t i, int64_t) { f(count * i / stretches, count * (i + 1) / stretches); });
}

}  // namespace jaxsparse
