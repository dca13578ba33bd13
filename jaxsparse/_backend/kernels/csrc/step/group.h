// Finding which entries of a gradient belong to the same row.
#pragma once

#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "base/job.h"
#include "base/sum.h"

namespace jaxsparse {

// The rows that a gradient touches within one range of the table, in rising order.
struct Groups {
  const int32_t* rows = nullptr;
  // Run i lists what row i sums, in the entries' own order, so that no sum depends on how the work
  // is divided. It has no `starts` if row i is simply entry i.
  Runs runs;
};

// What a Groups points into.
struct GroupMemory {
  Buffer rows, starts, order, weights;

  int64_t Bytes() const { return rows.Bytes() + starts.Bytes() + order.Bytes() + weights.Bytes(); }
};

// What a sort needs only while it runs.
struct SortMemory {
  Buffer keys, spare_keys, counts;

  int64_t Bytes() const { return keys.Bytes() + spare_keys.Bytes() + counts.Bytes(); }
};

// Groups the entries whose ids are in [low, high), and ignores all others.
Groups Group(const Entries& entries, uint32_t low, uint32_t high, SortMemory& scratch,
             GroupMemory& memory);

// The groups of ids that are sorted and distinct already.
Groups AlreadyGrouped(const Entries& entries, int64_t table_rows);

// parts + 1 bounds that cut the table into ranges with about as many ids each.
std::vector<uint32_t> SplitRows(const Entries& entries, int64_t table_rows, int parts);

}  // namespace jaxsparse
