// Defines the entry points for base/threads.h, for the loader and for tests.
#include "base/threads.h"

#include <algorithm>
#include <cstdint>

using namespace jaxsparse;

#pragma GCC visibility push(default)

extern "C" void jaxsparse_limit_threads(int64_t most) {
  thread_limit = std::clamp<int64_t>(most, 1, kMostThreads);
}

extern "C" void jaxsparse_simulate_threads(int64_t count) {
  simulated_threads = std::clamp<int64_t>(count, 0, kMostThreads);
}

// Writes the total time of the tasks since the last call, and the time of the longest.
extern "C" void jaxsparse_take_task_times(int64_t* total, int64_t* longest) {
  *total = total_task_nanoseconds.exchange(0), *longest = longest_task_nanoseconds.exchange(0);
}

#pragma GCC visibility pop
