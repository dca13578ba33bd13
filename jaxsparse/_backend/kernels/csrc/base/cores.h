// Moves a newly woken worker thread off the core of the thread that woke it.
//
// In a virtual machine, Linux takes a sleeping core for a busy one. It therefore often queues a
// woken thread behind its waker, on the same core, and the two run one after the other. To prevent
// that, the waker notes its core with CurrentCore, wakes the workers and calls LetWokenThreadsRun.
// Each worker first calls LeaveCore with the waker's core. On other systems these functions do
// nothing.
#pragma once

#if defined(__linux__)
#include <sched.h>
#endif

#include <atomic>
#include <chrono>

namespace jaxsparse {

#if defined(__linux__)

// Returns the number of the core that runs the calling thread, or -1 if that is unknown.
inline int CurrentCore() { return sched_getcpu(); }

// Yields the core, so that a worker queued behind the calling thread can run and leave.
inline void LetWokenThreadsRun() {
  using Clock = std::chrono::steady_clock;
  // A slow yield means that other work got the core, so all cores are busy. Skipping the yield for
  // ten times as long limits the loss to a tenth of the running time.
  static std::atomic<Clock::time_point> paused_until{Clock::time_point{}};
  const Clock::time_point start = Clock::now();
  if (start < paused_until.load()) return;
  sched_yield();
  const Clock::duration waited = Clock::now() - start;
  if (waited > std::chrono::microseconds(500)) paused_until = start + 10 * waited;
}

// Moves the calling thread to another allowed core if it is running on `core`. Excluding `core`
// from the thread's affinity forces the move, and the original affinity is then restored.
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
