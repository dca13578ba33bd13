// Groups the entries of a sparse gradient by the table row that they belong to.
#pragma once

#include <cstdint>

#include "base/buffer.h"
#include "base/job.h"
#include "base/partition.h"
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

// Does the same for the `count` `keys` that a Partition has dealt to the range, and overwrites
// them.
Groups GroupKeys(const Entries& entries, Key* keys, int64_t count, uint32_t low, uint32_t high,
                 SortMemory& scratch, GroupMemory& memory);

// Returns the payloads that the keys of `entries` must carry, or null for their positions.
inline const int32_t* PayloadsOf(const Entries& entries) {
  // Weights are found by position, so a weighted entry's source is looked up only after the sort.
  return entries.weights.data ? nullptr : entries.source;
}

// Returns the groups of `entries` whose ids are already sorted and distinct, without copying. The
// first id outside [0, table_rows) starts the padding.
Groups AlreadyGrouped(const Entries& entries, int64_t table_rows);

}  // namespace jaxsparse
