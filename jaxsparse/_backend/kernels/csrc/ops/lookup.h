// Pooled lookups, and the dot products that give their weights' gradient. xla.py defines both.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "base/parallel.h"

namespace jaxsparse {

// As Bags in _backend/entries.py. An id outside the table adds nothing.
struct Bags {
  int64_t count = 0, id_count = 0;
  const int32_t* ids = nullptr;
  const int32_t* offsets = nullptr;  // count + 1 of them, or null if all bags have one size.
  const void* weights = nullptr;     // In the type of the result, or null.

  // Where a bag's ids begin. Whatever the offsets hold, that is within the ids.
  uint32_t Start(int64_t bag) const {
    return offsets ? std::clamp<int64_t>(offsets[bag], 0, id_count) : bag * (id_count / count);
  }
};

// Writes a row of `sums`, which is float32 or float64, for each bag.
void SumBags(const Matrix& table, const Bags& bags, const Matrix& sums, const Pool& pool);

// dots[i] = table[ids[i]] · other[source[i]], or zero if either row is outside its matrix. `other`
// has the type of `dots`.
void DotRows(const Matrix& table, const int32_t* ids, const Matrix& other, const int32_t* source,
             const Matrix& dots, const Pool& pool);

}  // namespace jaxsparse
