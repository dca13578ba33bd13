// The two loops that everything else is made of: over a row's entries, and over scattered rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "job.h"

namespace jaxsparse {

constexpr int64_t kCacheLine = 64;

// Calls f(0) to f(size - 1), which must be independent. Whole vectors of a fixed length need none
// of the set-up that a compiler gives a loop of unknown length, which a narrow row cannot repay.
template <class F>
void ForEach(int64_t size, const F& f) {
  constexpr int64_t kLanes = 16;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma omp simd
    for (int64_t lane = 0; lane < kLanes; ++lane) f(i + lane);
  }
  if (__builtin_expect(i == size, true)) return;
#pragma omp simd simdlen(4)
  for (int64_t rest = i; rest < size; ++rest) f(rest);
}

// Asks for the start of a row. The hardware follows a longer one by itself.
inline void Prefetch(const Matrix& matrix, int64_t row) {
  const auto first = reinterpret_cast<uintptr_t>(matrix.Row(row));
  const uintptr_t end = first + std::min(matrix.row_bytes, 8 * kCacheLine);
  for (uintptr_t line = first & -kCacheLine; line < end; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
    asm volatile("");  // Or else GCC finds that this function does nothing, and drops its calls.
  }
}

// A few touched rows: few enough that their values stay in the first-level cache between passes.
struct Block {
  const int32_t* rows;
  int64_t size;
  int64_t ahead;     // How many rows early to ask for memory.
  int64_t readable;  // How far `rows` goes on, past this block.

  // Calls f(i, rows[i]), with later rows of the tables on their way.
  template <class F, class... Tables>
  void ForEachRow(const F& f, const Tables&... tables) const {
    for (int64_t i = 0; i < size; ++i) {
      if (i + ahead < readable) (Prefetch(tables, rows[i + ahead]), ...);
      f(i, int64_t{rows[i]});
    }
  }
};

}  // namespace jaxsparse
