// Computes pooled lookups, and the dot products that give the gradient of their weights.
// _backend/xla/reference.py defines both operations in XLA.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/matrix.h"
#include "base/parallel.h"

namespace jaxsparse {

// Describes `count` bags that share a flat list of `id_count` ids, like Bags in _backend/job.py. An
// id outside the table adds nothing.
struct Bags {
  int64_t count = 0, id_count = 0;
  const int32_t* ids = nullptr;
  const int32_t* offsets = nullptr;  // count + 1 of them, or null if all bags have one size.
  const void* weights = nullptr;     // One for each id, in the result's dtype, or null.
  int64_t size = count > 0 ? id_count / count : 0;  // Of each bag, if there are no offsets.

  // Returns the position in `ids` at which `bag` begins, or for bag == count the end of the last
  // bag. The position is clamped, so that bad offsets cannot cause a read outside `ids`.
  uint32_t Start(int64_t bag) const {
    return offsets ? std::clamp<int64_t>(offsets[bag], 0, id_count) : bag * size;
  }

  // Writes the Start of `many` bags, from bag `first` on.
  void Starts(int64_t first, int64_t many, uint32_t* starts) const {
    const Bags bags = *this;  // No store aliases this copy, so the loop need not reload it.
    for (int64_t i = 0; i < many; ++i) starts[i] = bags.Start(first + i);
  }

  // Returns how many ids of `bag` are not negative. The offsets must not decrease.
  int64_t SizeWithoutPadding(int64_t bag) const {
    return std::count_if(ids + Start(bag), ids + Start(bag + 1),
                         [](int32_t id) { return id >= 0; });
  }
};

// Describes the lookup of some bags in one table. Row i of `sums` belongs to bag `first_bag` + i.
// `sums` is float32 or float64, and `table` has the same dtype or is in half precision.
struct Lookup {
  Matrix table;
  Bags bags;
  int64_t first_bag;
  Matrix sums;                    // May be a range of the columns of a wider matrix.
  const bool* invalid = nullptr;  // Says which rows of `sums` are to be NaN, or is null.
};

// Calls f(i, begin, end) in parallel, on ranges that cover the rows of each lookups[i].sums. The
// lookups keep their order, so that a thread tends to step the tables that it has just read.
void ForEachBagRange(const std::vector<Lookup>& lookups, const Pool& pool,
                     const std::function<void(int64_t i, int64_t begin, int64_t end)>& f);

// Writes the weighted sums of bags to the rows [begin, end) of `lookup.sums`, on the calling
// thread. It reads no id that lies beyond those bags.
void SumRange(const Lookup& lookup, int64_t begin, int64_t end);

// Writes all the sums of all `lookups`.
void SumBags(const std::vector<Lookup>& lookups, const Pool& pool);

// Writes dots[i] = table[ids[i]] · other[source[i]] for each row i of `dots`, or zero if either row
// lies outside its matrix. `other` has the dtype of `dots`.
void DotRows(const Matrix& table, const int32_t* ids, const Matrix& other, const int32_t* source,
             const Matrix& dots, const Pool& pool);

}  // namespace jaxsparse
