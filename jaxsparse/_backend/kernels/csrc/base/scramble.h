// Defines the integer hash behind stochastic rounding and the id map's hash table.
#pragma once

#include <cstdint>

namespace jaxsparse {

// 2^32 divided by the golden ratio.
constexpr uint32_t kGolden = 0x9e3779b9u;

// Returns `x` mixed by MurmurHash3's finalizer, exactly as `scramble` in _backend/precision.py
// does.
inline uint32_t Scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace jaxsparse
