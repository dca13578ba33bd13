// Implements the sums of base/sum.h, with the running totals held in vector registers.
#include "base/sum.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "base/instruction_set.h"
#include "base/prefetch.h"

namespace jaxsparse {
namespace {

constexpr int64_t kMaxVectors = 8;  // Half of AVX2's registers.
// Most ids of a batch are repeats that hit the cache, so keeping memory busy takes a long distance.
constexpr int64_t kSumBytesAhead = 16384;
// A matrix up to this size stays in the cache without prefetching.
constexpr int64_t kCachedBytes = 512 << 10;

// Holds kLength numbers. Compilers keep an array of these in registers, but would put an array of
// plain numbers on the stack.
template <class T, int64_t kLength>
struct Vector {
  typedef T Numbers __attribute__((vector_size(kLength * sizeof(T))));
  Numbers numbers;

  template <class Format>
  void Load(const typename Format::Stored* from) {
    if constexpr (std::is_same_v<Format, Full<T>>) {
      std::memcpy(&numbers, from, sizeof numbers);
    } else {
      Widen<Format>(from, std::make_index_sequence<kLength>{});
    }
  }

 private:
  // Does what Format::Widen does, on a whole vector. GCC would vectorize a loop of those calls in
  // halves and join them on the stack, where the load of the whole has to wait for both stores.
  template <class Format, size_t... kLane>
  void Widen(const uint16_t* from, std::index_sequence<kLane...>) {
    typedef uint32_t Bits __attribute__((vector_size(sizeof(Numbers))));
    if constexpr (!std::is_same_v<T, float> || kLength == 1) {
      numbers = Numbers{Format::Widen(from[kLane])...};
    } else if constexpr (std::is_same_v<Format, BFloat16>) {
      numbers = reinterpret_cast<Numbers>(Bits{from[kLane]...} << 16);
    } else {
      constexpr uint32_t kRebias = (127 - 15) << 23;
      const Bits half{from[kLane]...}, magnitude = half & 0x7fff;
      const Bits is_subnormal = -((magnitude - 0x400) >> 31),
                 is_special = -((0x7bff - magnitude) >> 31);
      // A subnormal number is read with the least normal exponent, whose implied 1 is then taken
      // off.
      const Bits bits =
          (magnitude << 13) + kRebias + (is_special & kRebias) + (is_subnormal & 1 << 23);
      const Numbers value = reinterpret_cast<Numbers>(bits) -
                            reinterpret_cast<Numbers>(is_subnormal & (kRebias + (1 << 23)));
      numbers = reinterpret_cast<Numbers>(reinterpret_cast<Bits>(value) | (half & 0x8000) << 16);
    }
  }
};

// Implements SumPass, summing each run in registers, one tile of kVectors * kLength columns at a
// time. To serve any width without a scalar tail, the last tile and the last vector are moved back
// until they end where the row ends. Columns in an overlap are summed twice, to the same result.
template <class T, class Format, int64_t kLength, int64_t kVectors>
void SumRuns(const Matrix& from, const Runs& all, const Upcoming& upcoming, T* sums,
             int64_t pitch) {
  using Stored = typename Format::Stored;
  using V = Vector<T, kLength>;
  constexpr int64_t kTile = kVectors * kLength, kTileBytes = kTile * sizeof(Stored);
  // The compiler knows that no store aliases these local copies, so it need not reload them.
  const Matrix matrix = from;
  const Runs runs = all;
  const int64_t width = matrix.width, stride = matrix.row_bytes / sizeof(Stored);
  const int64_t last_tile = std::max<int64_t>(width - kTile, 0);
  const int64_t last_vector = std::min(kTile, width) - kLength;
  const auto column = [=](int64_t v) { return v + 1 < kVectors ? v * kLength : last_vector; };
  const int64_t ahead = std::clamp<int64_t>(kSumBytesAhead / (width * sizeof(Stored)), 2, 64);
  const bool cached = matrix.rows * matrix.row_bytes <= kCachedBytes;
  const int64_t prefetch_end = cached ? 0 : runs.entries - ahead;
  const bool aligned =
      (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_bytes) % kCacheLine == 0;
  const T* weights = static_cast<const T*>(runs.weights);

  for (int64_t run = 0; run < runs.size; ++run, sums += pitch) {
    for (int t = 0; t < upcoming.count && run < upcoming.size; ++t) {
      PrefetchRow<kSecondLevel>(*upcoming.tables[t], upcoming.rows[run]);
    }
    const int64_t begin = runs.starts[run], end = runs.starts[run + 1];
    for (int64_t tile = 0;; tile = std::min(tile + kTile, last_tile)) {
      const Stored* base = reinterpret_cast<const Stored*>(matrix.data) + tile;
      V sum[kVectors] = {};
      for (int64_t i = begin; i < end; ++i) {
        if (i < prefetch_end) {
          const int64_t later = runs.order[i + ahead] * matrix.row_bytes;
          for (int64_t at = 0; at < kTileBytes; at += kCacheLine)
            Prefetch<kSecondLevel>(base, later + at);
          if (!aligned)
            Prefetch<kSecondLevel>(base, later + (last_vector + kLength) * sizeof(Stored) - 1);
        }
        if (runs.order[i] >= matrix.rows) continue;
        const Stored* row = base + runs.order[i] * stride;
        const T weight = weights ? weights[i] : 1;
#pragma GCC unroll 8
        for (int64_t v = 0; v < kVectors; ++v) {
          V x;
          x.template Load<Format>(row + column(v));
          sum[v].numbers += weight * x.numbers;
        }
      }
#pragma GCC unroll 8
      for (int64_t v = 0; v < kVectors; ++v) {
        const auto numbers = sum[v].numbers;
        std::memcpy(sums + tile + column(v), &numbers, sizeof numbers);
      }
      if (tile == last_tile) break;
    }
  }
}

int64_t DivideUp(int64_t x, int64_t y) { return (x + y - 1) / y; }

// Returns the variant of SumRuns that covers `width` with the fewest tiles of at most kMost
// vectors, and among those the one with the fewest vectors in a tile.
template <InstructionSet kSet, class T, class Format, int64_t kMost, int64_t kVectors = kMost>
SumPass<T> LoopFor(int64_t width) {
  constexpr int64_t kLength = VectorBytes(kSet) / sizeof(T);
  if constexpr (kVectors > 1) {
    const int64_t vectors = DivideUp(width, kLength);
    if (DivideUp(vectors, DivideUp(vectors, kMost)) < kVectors) {
      return LoopFor<kSet, T, Format, kMost, kVectors - 1>(width);
    }
  }
  return CompiledFor<kSet, SumRuns<T, Format, kLength, kVectors>>();
}

}  // namespace

template <class T>
SumPass<T> SumPassOf(const Matrix& matrix) {
  return WithFormat<T>(matrix, [width = matrix.width](auto format) -> SumPass<T> {
    using Format = decltype(format);
    using Set = InstructionSet;
    // float64 serves to check results, not to be fast, so few variants are compiled for it.
    constexpr int64_t kMost = sizeof(T) == 8 ? 1 : kMaxVectors;
    const auto fits = [=](Set set) {
      return set <= instruction_set && VectorBytes(set) <= width * int64_t{sizeof(T)};
    };
    if (fits(Set::kAvx512)) return LoopFor<Set::kAvx512, T, Format, kMost>(width);
    if (fits(Set::kAvx2)) return LoopFor<Set::kAvx2, T, Format, kMost>(width);
    if (fits(Set::kBaseline)) return LoopFor<Set::kBaseline, T, Format, kMost>(width);
    return CompiledFor<Set::kBaseline, SumRuns<T, Format, 1, 1>>();
  });
}

template SumPass<float> SumPassOf(const Matrix&);
template SumPass<double> SumPassOf(const Matrix&);

}  // namespace jaxsparse
