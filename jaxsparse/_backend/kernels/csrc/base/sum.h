// Summing runs of a matrix's rows. A pooled lookup does it to a table, with a run for each bag, and
// its backward pass does it to the bags' gradients, with a run for each row of the table.
#pragma once

#include <array>
#include <cstdint>

#include "base/matrix.h"

namespace jaxsparse {

// Run r is the sum of weights[i] * matrix[order[i]], for i from starts[r] up to starts[r + 1]. A
// row outside the matrix adds nothing.
struct Runs {
  int64_t size = 0;
  const uint32_t *starts = nullptr, *order = nullptr;
  const void* weights = nullptr;  // In the type of the arithmetic, or null for ones.
  int64_t entries = 0;            // The length of `order`, which may go on past the last run.

  Runs Slice(int64_t begin, int64_t count) const {
    return {count, starts ? starts + begin : nullptr, order, weights, entries};
  }
};

// Rows that the caller needs next: rows[r] of each table is prefetched while run r is summed.
struct Upcoming {
  const int32_t* rows = nullptr;
  int64_t size = 0;
  int count = 0;
  std::array<const Matrix*, 4> tables = {};
};

// Writes a row of `sums` for each run.
template <class T>
using SumPass = void (*)(const Matrix& matrix, const Runs& runs, const Upcoming& upcoming, T* sums);

// The loop for this matrix's format and width, on this processor.
template <class T>
SumPass<T> SumPassOf(const Matrix& matrix);

}  // namespace jaxsparse
