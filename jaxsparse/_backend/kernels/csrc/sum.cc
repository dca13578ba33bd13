#include "sum.h"

#include <algorithm>

#include "instruction_set.h"
#include "loops.h"

namespace jaxsparse {
namespace {

constexpr int64_t kMaxVectors = 8;  // Of 16 numbers: a quarter of AVX-512's registers.
constexpr int64_t kSumBytesAhead = 4096;

// Sums a run in registers, one tile of kVectors * kLength columns at a time. To serve any width
// without a scalar tail, the last tile and the last vector are moved back until they end with the
// row. The columns that two of them then share are summed twice, to the same result.
template <class T, class Format, int64_t kLength, int64_t kVectors>
void SumRuns(const Matrix& from, const Runs& all, const Upcoming& upcoming, T* sums) {
  using Stored = typename Format::Stored;
  constexpr int64_t kTile = kVectors * kLength, kTileBytes = kTile * sizeof(Stored);
  // Copies, which the compiler knows that no store can change.
  const Matrix matrix = from;
  const Runs runs = all;
  const int64_t width = matrix.width;
  const int64_t last_tile = std::max<int64_t>(width - kTile, 0);
  const int64_t last_vector = std::min(kTile, width) - kLength;
  const auto column = [=](int64_t v) { return v + 1 < kVectors ? v * kLength : last_vector; };
  const int64_t ahead = std::clamp<int64_t>(kSumBytesAhead / matrix.row_bytes, 2, 32);
  const bool aligned =
      (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_bytes) % kCacheLine == 0;
  static constexpr T kOne = 1;
  const T* weights = runs.weights ? static_cast<const T*>(runs.weights) : &kOne;
  const int64_t weight_stride = runs.weights != nullptr;

  for (int64_t run = 0; run < runs.size; ++run, sums += width) {
    for (int t = 0; t < upcoming.count; ++t) PrefetchRow(*upcoming.tables[t], upcoming.rows[run]);
    const int64_t begin = runs.starts[run], end = runs.starts[run + 1];
    for (int64_t tile = 0;; tile = std::min(tile + kTile, last_tile)) {
      const Stored* base = reinterpret_cast<const Stored*>(matrix.data) + tile;
      T sum[kVectors][kLength] = {};
      for (int64_t i = begin; i < end; ++i) {
        const int64_t later = runs.order[std::min(i + ahead, runs.entries - 1)] * matrix.row_bytes;
        for (int64_t byte = 0; byte < kTileBytes; byte += kCacheLine) Prefetch(base, later + byte);
        if (!aligned) Prefetch(base, later + (last_vector + kLength) * sizeof(Stored) - 1);
        if (runs.order[i] >= matrix.rows) continue;
        const Stored* row = base + runs.order[i] * width;
        const T weight = weights[i * weight_stride];
#pragma GCC unroll 8
        for (int64_t v = 0; v < kVectors; ++v) {
#pragma omp simd
          for (int64_t j = 0; j < kLength; ++j) {
            sum[v][j] += weight * Format::Widen(row[column(v) + j]);
          }
        }
      }
#pragma GCC unroll 8
      for (int64_t v = 0; v < kVectors; ++v) {
#pragma omp simd
        for (int64_t j = 0; j < kLength; ++j) sums[tile + column(v) + j] = sum[v][j];
      }
      if (tile == last_tile) break;
    }
  }
}

template <class T, class Format, int64_t kLength, int64_t kVectors>
SumPass<T> WithAtMost(int64_t vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return WithAtMost<T, Format, kLength, kVectors - 1>(vectors);
  }
  return Vectorized<SumRuns<T, Format, kLength, kVectors>>();
}

int64_t DivideUp(int64_t x, int64_t y) { return (x + y - 1) / y; }

}  // namespace

template <class T>
SumPass<T> SumPassOf(const Matrix& matrix) {
  return WithFormat<T>(matrix, [width = matrix.width](auto format) {
    using Format = decltype(format);
    // float64 is for checking, not for speed, so it gets few loops to compile.
    constexpr int64_t kMost = sizeof(T) == 8 ? 1 : kMaxVectors;
    if (width < 4) return WithAtMost<T, Format, 1, 1>(1);
    if (width < kLanes) return WithAtMost<T, Format, 4, (kMost + 1) / 2>(DivideUp(width, 4));
    const int64_t vectors = DivideUp(width, kLanes);
    return WithAtMost<T, Format, kLanes, kMost>(DivideUp(vectors, DivideUp(vectors, kMost)));
  });
}

template SumPass<float> SumPassOf(const Matrix&);
template SumPass<double> SumPassOf(const Matrix&);

}  // namespace jaxsparse
