// Sums runs of a matrix's rows. A pooled lookup sums rows of the table, with one run for each bag.
// Its backward pass sums the bags' gradients, with one run for each touched row of the table.
#pragma once

#include <array>
#include <cstdint>

#include "base/matrix.h"

namespace jaxsparse {

// Describes `size` weighted sums, in the manner of a CSR matrix. Run r is the sum of weights[i] *
// matrix[order[i]] for i in [starts[r], starts[r + 1]). A row outside the matrix adds nothing.
struct Runs {
  int64_t size = 0;
  const uint32_t *starts = nullptr, *order = nullptr;
  const void* weights = nullptr;  // In the compute dtype, or null for ones.
  int64_t entries = 0;            // The length of `order`, which may continue past the last run.

  // Returns the `count` runs that start with run `begin`.
  Runs Slice(int64_t begin, int64_t count) const {
    return {count, starts ? starts + begin : nullptr, order, weights, entries};
  }
};

// Lists rows that the caller needs next. While run r is summed, rows[r] of each table is
// prefetched.
struct Upcoming {
  const int32_t* rows = nullptr;
  int64_t size = 0;  // The length of `rows`.
  int count = 0;     // How many of `tables` are set.
  std::array<const Matrix*, 4> tables = {};
};

// Sums each of `runs` over the rows of `matrix`, into rows of `sums` that start `pitch` elements
// apart, and prefetches `upcoming`. T is the compute dtype.
template <class T>
using SumPass = void (*)(const Matrix& matrix, const Runs& runs, const Upcoming& upcoming, T* sums,
                         int64_t pitch);

// Returns the SumPass for the format and width of `matrix`, and for the instruction set in use.
template <class T>
SumPass<T> SumPassOf(const Matrix& matrix);

}  // namespace jaxsparse
