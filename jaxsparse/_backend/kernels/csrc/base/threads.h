// Holds the process-wide settings that overrule the size of a borrowed thread pool.
#pragma once

#include <time.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace jaxsparse {

// Partition numbers its ranges in 16 bits, and its bookkeeping grows with their square.
constexpr int64_t kMostThreads = 256;

// XLA and torch size their pools by the machine, although a container may be allowed the time of
// only a few cores. Every thread that is woken spends some of that time.
inline std::atomic<int64_t> thread_limit{kMostThreads};

// If not 0, work is divided as for this many threads, whatever the pool has, and tasks are timed.
// Tests and the benchmark can thus see on a small machine how work would be divided on a large one.
inline std::atomic<int64_t> simulated_threads{0};
inline std::atomic<int64_t> total_task_nanoseconds{0}, longest_task_nanoseconds{0};

// Returns for how many threads to divide work, if the pool has `offered`.
inline int64_t ThreadsToUse(int64_t offered) {
  const int64_t simulated = simulated_threads;
  return simulated ? simulated : std::clamp<int64_t>(offered, 1, thread_limit);
}

// Adds the processor time of its scope to the times above, if threads are being simulated.
class TaskTimer {
 public:
  ~TaskTimer() {
    if (start_ < 0) return;
    const int64_t taken = Now() - start_;
    total_task_nanoseconds += taken;
    int64_t longest = longest_task_nanoseconds;
    while (longest < taken && !longest_task_nanoseconds.compare_exchange_weak(longest, taken)) {
    }
  }

 private:
  static int64_t Now() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
  }

  const int64_t start_ = simulated_threads.load(std::memory_order_relaxed) ? Now() : -1;
};

}  // namespace jaxsparse
