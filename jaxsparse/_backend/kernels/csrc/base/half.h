// Converts between float32 and the half-precision formats, bfloat16 and float16.
//
// The conversions use branch-free integer arithmetic, which the compiler can vectorize. Stochastic
// rounding matches _backend/precision.py bit for bit.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "base/scramble.h"

namespace jaxsparse {

// Returns the bits of `from` as a value of type To, like C++20's std::bit_cast.
template <class To, class From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Bit patterns of float32: everything but the sign, and positive infinity.
constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;

// Describes the bfloat16 storage format, which is the upper 16 bits of a float32.
struct BFloat16 {
  using Stored = uint16_t;

  // Returns `half` as a float32, exactly.
  static float Widen(uint16_t half) { return BitCast<float>(uint32_t{half} << 16); }

  // Returns `x` rounded to the nearest bfloat16, with ties to even.
  static uint16_t Nearest(float x) { return Carry(x, 0x7fff + (BitCast<uint32_t>(x) >> 16 & 1)); }

  // Returns `x` rounded up or down at random, without bias. `noise` is 32 uniform random bits.
  static uint16_t Stochastic(float x, uint32_t noise) { return Carry(x, noise >> 16); }

 private:
  // Adds `increment` to the bits of `x` and returns the upper 16. A NaN is handled apart, because a
  // carry or the truncation could turn it into a number.
  static uint16_t Carry(float x, uint32_t increment) {
    const uint32_t bits = BitCast<uint32_t>(x);
    return (x != x ? 0x7fc00000 : bits + increment) >> 16;
  }
};

// Describes the IEEE float16 storage format.
struct Float16 {
  using Stored = uint16_t;

  // Returns `half` as a float32, exactly.
  static float Widen(uint16_t half) {
    const int32_t magnitude = half & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return BitCast<float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
  }

  // Returns `x` rounded to the nearest float16, with ties to even. Overflow gives infinity.
  static uint16_t Nearest(float x) {
    const uint32_t bits = BitCast<uint32_t>(x), magnitude = bits & kMagnitude;
    const uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, as subnormal float16 values are, so adding 0.5 makes
    // the hardware do the rounding.
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
    const uint32_t finite = magnitude < kMinNormal ? subnormal : std::min(normal, 0x7c00u);
    return (magnitude > kInfinity ? 0x7e00 : finite) | (bits >> 16 & 0x8000);
  }

  // Returns `x` rounded up or down at random, without bias. `noise` is 32 uniform random bits.
  static uint16_t Stochastic(float x, uint32_t noise) {
    const uint32_t bits = BitCast<uint32_t>(x), magnitude = bits & kMagnitude;
    const uint32_t normal = (magnitude + (noise >> 19)) & ~0x1fffu;
    // Subnormal results are multiples of 2^-24, so they are rounded as a count of such steps.
    const float steps = BitCast<float>(std::min(magnitude, kMinNormal)) * 0x1p24f;
    const float whole = static_cast<float>(static_cast<int32_t>(steps));
    const float chance = static_cast<float>(static_cast<int32_t>(noise >> 8)) * 0x1p-24f;
    const float subnormal = (whole + (chance < steps - whole ? 1.0f : 0.0f)) * 0x1p-24f;
    const uint32_t rounded = magnitude < kMinNormal ? BitCast<uint32_t>(subnormal) : normal;
    return Nearest(BitCast<float>(magnitude >= kInfinity ? bits : rounded | (bits & ~kMagnitude)));
  }

 private:
  // The difference between the exponent biases, and the least normal float16, as float32 bits.
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kMinNormal = (127 - 14) << 23;
};

// Generates the random bits for rounding one row. They depend only on the seed, the row and the
// column, so results do not depend on which thread steps the row.
class RowNoise {
 public:
  RowNoise(const std::array<uint32_t, 2>& seed, uint32_t row)
      : base_(Scramble(row ^ seed[0]) + seed[1]) {}

  // Returns 32 random bits for `column`.
  uint32_t operator()(uint32_t column) const { return Scramble(base_ + column * kGolden); }

 private:
  uint32_t base_;
};

}  // namespace jaxsparse
