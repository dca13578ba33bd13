// Getting a woken thread onto a core of its own.
//
// In a virtual machine Linux takes a sleeping core for a busy one, and so often queues a thread
// that we wake behind ourselves, where it helps with nothing. The waker therefore notes its core
// and calls LetWokenThreadsRun, and each woken thread first calls LeaveCore.
#pragma once

#if defined(__linux__)
#include <sched.h>
#endif

#include <atomic>
#include <chrono>

namespace jaxsparse {

#if defined(__linux__)

inline int CurrentCore() { return sched_getcpu(); }

inline void LetWokenThreadsRun() {
  using Clock = std::chrono::steady_clock;
  // A yield that takes long went to other work, so the cores are busy. Going without for ten times
  // as long bounds what is lost to that at a tenth.
  static std::atomic<Clock::time_point> paused_until{Clock::time_point{}};
  const Clock::time_point start = Clock::now();
  if (start < paused_until.load()) return;
  sched_yield();
  const Clock::duration waited = Clock::now() - start;
  if (waited > std::chrono::microseconds(500)) paused_until = start + 10 * waited;
}

// The thread's affinity ends as it began.
inline void LeaveCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || CurrentCore() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}

#else

inline int CurrentCore() { return -1; }
inline void LetWokenThreadsRun() {}
inline void LeaveCore(int) {}

#endif

}  // namespace jaxsparse
