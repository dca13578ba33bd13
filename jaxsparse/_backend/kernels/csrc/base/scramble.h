// MurmurHash3's finalizer, as in _backend/precision.py.
#pragma once

#include <cstdint>

namespace jaxsparse {

constexpr uint32_t kGolden = 0x9e3779b9u;

inline uint32_t Scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace jaxsparse
