// Collects the positions that pass a test into short lists. A loop over such a list knows which
// items come next, and so can prefetch for them.
#pragma once

#include <cstdint>

namespace jaxsparse {

// Finds, in order, each i below `count` for which picked(i) is true, and calls f(positions, size)
// on lists of at most kMost of them. `picked` must be free of branches, so that it is vectorized.
template <int64_t kMost, class Picked, class F>
void ForEachSelection(int64_t count, const Picked& picked, const F& f) {
  constexpr uint32_t kBits = 32;
  static_assert(kMost >= kBits);
  int64_t positions[kMost];
  for (int64_t next = 0; next < count;) {
    int64_t size = 0;
    for (; next < count && size + kBits <= kMost; next += kBits) {
      uint32_t mask = 0;
      if (next + kBits <= count) {
#pragma GCC unroll 2
        for (uint32_t i = 0; i < kBits; ++i) mask |= uint32_t(picked(next + i)) << i;
      } else {
        for (uint32_t i = 0; next + i < count; ++i) mask |= uint32_t(picked(next + i)) << i;
      }
      for (; mask != 0; mask &= mask - 1) positions[size++] = next + __builtin_ctz(mask);
    }
    f(positions, size);
  }
}

}  // namespace jaxsparse
