// The loops that everything else is made of: over a row's entries, and over scattered rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "base/buffer.h"
#include "base/matrix.h"
#include "base/prefetch.h"
#include "base/sum.h"

namespace jaxsparse {

constexpr int64_t kLanes = 16;

// A scattered row that a later loop will need.
template <class E>
struct Later {
  const E* row;

  void AskForVector(int64_t i) const {
    for (int64_t byte = 0; byte < kLanes * int64_t{sizeof(E)}; byte += kCacheLine) {
      if (i * sizeof(E) % kCacheLine == 0) Prefetch(row, i * sizeof(E) + byte);
    }
  }
  // The row may not begin where a line does.
  void AskForEnd(int64_t size) const { Prefetch(row, size * sizeof(E) - 1); }
};

// Consecutive rows. The hardware does not run far enough ahead of them while it is kept this busy.
template <class E>
struct Stream {
  const E* row;

  void AskForVector(int64_t i) const { Later<E>{row}.AskForVector(i + kBytesAhead / sizeof(E)); }
  void AskForEnd(int64_t) const {}
};

// Calls f(0) to f(size - 1), which must be independent. Whole vectors of a fixed length need none
// of the set-up that a compiler gives a loop of unknown length, which a narrow row cannot repay.
// Asking for `wanted` memory a line at a time, and not in a burst, overlaps it with the arithmetic.
template <class F, class... Wanted>
void ForEach(int64_t size, const F& f, const Wanted... wanted) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    (wanted.AskForVector(i), ...);
#pragma omp simd simdlen(kLanes)
    for (int64_t lane = 0; lane < kLanes; ++lane) f(i + lane);
  }
  (wanted.AskForEnd(size), ...);
  if (__builtin_expect(i == size, true)) return;
  (wanted.AskForVector(i), ...);
#pragma omp simd simdlen(4)
  for (int64_t rest = i; rest < size; ++rest) f(rest);
}

// The sum of f(0) to f(size - 1). Partial sums in a fixed number of lanes can be vectorized, and
// round alike on every instruction set.
template <class T, class F>
T SumOf(int64_t size, const F& f) {
  T lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma omp simd simdlen(kLanes)
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += f(i + lane);
  }
  T quarter[kLanes / 4];
#pragma omp simd
  for (int lane = 0; lane < kLanes / 4; ++lane) {
    quarter[lane] = (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12]);
  }
  T sum = (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
  for (; i < size; ++i) sum += f(i);
  return sum;
}

constexpr int64_t kAnyWidth = 0;

// Narrow rows cost more in loop overhead than in arithmetic, so the usual widths get loops of their
// own. Calls f with a compile-time constant: the width if it is one of those, or else kAnyWidth.
template <class T, class F>
auto WithWidth(int64_t width, const F& f) {
  if constexpr (std::is_same_v<T, float>) {
    if (width == 16) return f(std::integral_constant<int64_t, 16>{});
    if (width == 32) return f(std::integral_constant<int64_t, 32>{});
    if (width == 64) return f(std::integral_constant<int64_t, 64>{});
  }
  return f(std::integral_constant<int64_t, kAnyWidth>{});
}

template <int64_t kWidth>
int64_t WidthOf(const Matrix& matrix) {
  return kWidth == kAnyWidth ? matrix.width : kWidth;
}

// A few touched rows: few enough that their values stay in the first-level cache between passes.
struct Block {
  const int32_t* rows;
  Runs runs;         // As in Groups.
  int64_t ahead;     // How many rows early to ask for memory.
  int64_t readable;  // How far `rows` goes on, past this block.

  // Calls f(i, rows[i], a later row).
  template <class F>
  void ForEachRow(const F& f) const {
    for (int64_t i = 0; i < runs.size; ++i) f(i, rows[i], rows[std::min(i + ahead, readable - 1)]);
  }

  // Sums the entries for row i of a gradient that is not factored.
  template <int64_t kWidth, class Format, class T>
  void Sum(const Matrix& grad, int64_t i, Format format, T* sum) const {
    const uint32_t *starts = runs.starts, *order = runs.order;
    const int64_t width = WidthOf<kWidth>(grad), last = runs.entries - 1, end = starts[i + 1];
    const auto add = [&](int64_t at, auto so_far) {
      const auto* from = RowOf(grad, order[at], format);
      const Later<typename Format::Stored> later{
          RowOf(grad, order[std::min(at + ahead, last)], format)};
      ForEach(width, [&](int64_t j) { sum[j] = so_far(j) + format.Widen(from[j]); }, later);
    };
    add(starts[i], [](int64_t) { return T{0}; });
    for (int64_t at = starts[i] + 1; at < end; ++at) add(at, [=](int64_t j) { return sum[j]; });
  }
};

}  // namespace jaxsparse
