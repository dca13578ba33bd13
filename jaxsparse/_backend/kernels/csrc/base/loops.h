// Defines the vectorized, prefetching loops that the kernels are built from: over the columns of a
// row, and over scattered rows of a table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "base/buffer.h"
#include "base/matrix.h"
#include "base/prefetch.h"
#include "base/sum.h"

namespace jaxsparse {

// The number of columns that a loop handles at once, on every instruction set.
constexpr int64_t kLanes = 16;

// Names a row that a later iteration will need, for ForEach to prefetch.
template <class E>
struct ScatteredRow {
  const E* row;

  // Prefetches the kLanes elements from column `i` on, unless an earlier call covered their line.
  void PrefetchVector(int64_t i) const {
    for (int64_t byte = 0; byte < kLanes * int64_t{sizeof(E)}; byte += kCacheLine) {
      if (i * sizeof(E) % kCacheLine == 0) Prefetch(row, i * sizeof(E) + byte);
    }
  }
  // Prefetches the last byte of a row of `size` elements. A row that is not aligned to a cache line
  // ends in a line that PrefetchVector misses.
  void PrefetchEnd(int64_t size) const { Prefetch(row, size * sizeof(E) - 1); }
};

// Names the current row of an array that is visited in order, for ForEach to prefetch beyond. The
// hardware prefetcher does not run far enough ahead while scattered rows keep memory busy.
template <class E>
struct SequentialRow {
  const E* row;

  // Prefetches the memory that lies kBytesAhead past column `i`.
  void PrefetchVector(int64_t i) const {
    ScatteredRow<E>{row}.PrefetchVector(i + kBytesAhead / sizeof(E));
  }
  void PrefetchEnd(int64_t) const {}
};

// Calls f(0) to f(size - 1), which must be independent of each other, and meanwhile prefetches
// `targets`, each a ScatteredRow or a SequentialRow.
//
// The loop takes kLanes columns at a time. An inner loop of fixed length needs none of the set-up
// that compilers give a loop of unknown length, which would cost more than a narrow row's work. The
// prefetches are issued a cache line at a time, not in a burst, so that they overlap the
// arithmetic.
template <class F, class... Targets>
void ForEach(int64_t size, const F& f, const Targets... targets) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    (targets.PrefetchVector(i), ...);
#pragma omp simd simdlen(kLanes)
    for (int64_t lane = 0; lane < kLanes; ++lane) f(i + lane);
  }
  (targets.PrefetchEnd(size), ...);
  if (__builtin_expect(i == size, true)) return;
  (targets.PrefetchVector(i), ...);
#pragma omp simd simdlen(4)
  for (int64_t rest = i; rest < size; ++rest) f(rest);
}

// Returns the sum of f(0) to f(size - 1). Keeping exactly kLanes partial sums lets the loop be
// vectorized, and makes it round alike on every instruction set.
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

// Stands for a width that is known only at run time.
constexpr int64_t kAnyWidth = 0;

// Calls f with a std::integral_constant and returns its result. The constant is `width` if that is
// one of the usual widths and T is float, and otherwise kAnyWidth. Narrow rows cost more in loop
// overhead than in arithmetic, so the usual widths get specialized loops.
template <class T, class F>
auto WithWidth(int64_t width, const F& f) {
  if constexpr (std::is_same_v<T, float>) {
    if (width == 16) return f(std::integral_constant<int64_t, 16>{});
    if (width == 32) return f(std::integral_constant<int64_t, 32>{});
    if (width == 64) return f(std::integral_constant<int64_t, 64>{});
  }
  return f(std::integral_constant<int64_t, kAnyWidth>{});
}

// Returns the width of `matrix`, as a compile-time constant unless kWidth is kAnyWidth.
template <int64_t kWidth>
int64_t WidthOf(const Matrix& matrix) {
  return kWidth == kAnyWidth ? matrix.width : kWidth;
}

// Describes a few touched rows: few enough that their values stay in the L1 cache between passes.
struct Block {
  const int32_t* rows;  // The id of each row.
  Runs runs;            // The gradient entries of each row, as in Groups (step/group.h).
  int64_t ahead;        // The prefetch distance, in rows.
  int64_t readable;     // The length of `rows`, which continues past this block.

  // Calls f(i, rows[i], later) for each row of the block, where `later` is the row to prefetch.
  template <class F>
  void ForEachRow(const F& f) const {
    for (int64_t i = 0; i < runs.size; ++i) f(i, rows[i], rows[std::min(i + ahead, readable - 1)]);
  }

  // Writes to `sum` the total of the entries of the block's row i. `grad` holds the values of a
  // gradient that is not factored, stored in `format`.
  template <int64_t kWidth, class Format, class T>
  void Sum(const Matrix& grad, int64_t i, Format format, T* sum) const {
    const uint32_t *starts = runs.starts, *order = runs.order;
    const int64_t width = WidthOf<kWidth>(grad), last = runs.entries - 1, end = starts[i + 1];
    const auto add = [&](int64_t at, auto so_far) {
      const auto* from = RowOf(grad, order[at], format);
      const ScatteredRow<typename Format::Stored> later{
          RowOf(grad, order[std::min(at + ahead, last)], format)};
      ForEach(width, [&](int64_t j) { sum[j] = so_far(j) + format.Widen(from[j]); }, later);
    };
    add(starts[i], [](int64_t) { return T{0}; });
    for (int64_t at = starts[i] + 1; at < end; ++at) add(at, [=](int64_t j) { return sum[j]; });
  }
};

}  // namespace jaxsparse
