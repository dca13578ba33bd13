// Groups the entries of a sparse gradient by the table row that they belong to.
#pragma once

#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "base/job.h"
#include "base/sum.h"

namespace jaxsparse {

// Lists the distinct rows that a gradient touches within one range of the table, in increasing
// order.
struct Groups {
  const int32_t* rows = nullptr;
  // Run i lists the entries of rows[i] in their original order, so that no sum depends on how the
  // work is divided among threads. `starts` is null if rows[i] has entry i and no other.
  Runs runs;
};

// Owns the arrays that a Groups points into.
struct GroupMemory {
  Buffer rows, starts, order, weights;

  // Returns the total size of the buffers.
  int64_t Bytes() const { return rows.Bytes() + starts.Bytes() + order.Bytes() + weights.Bytes(); }
};

// Owns the arrays that a sort needs only while it runs.
struct SortMemory {
  Buffer keys, spare_keys, counts;

  // Returns the total size of the buffers.
  int64_t Bytes() const { return keys.Bytes() + spare_keys.Bytes() + counts.Bytes(); }
};

// Returns the groups of those `entries` whose ids are in [low, high), and ignores all others. The
// result points into `memory`, and `scratch` is free for another sort as soon as this returns.
Groups Group(const Entries& entries, uint32_t low, uint32_t high, SortMemory& scratch,
             GroupMemory& memory);

// Returns the groups of `entries` whose ids are already sorted and distinct, without copying. The
// first id outside [0, table_rows) starts the padding.
Groups AlreadyGrouped(const Entries& entries, int64_t table_rows);

// Returns parts + 1 bounds, from 0 to `table_rows`, that divide the table into ranges with about
// equally many of `entries` in each. The bounds are estimated from a sample of the ids.
std::vector<uint32_t> SplitRows(const Entries& entries, int64_t table_rows, int parts);

}  // namespace jaxsparse
