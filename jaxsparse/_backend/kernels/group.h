// Finding which entries of a gradient belong to the same row.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxsparse {

// The rows that a gradient touches within one range of the table, in rising order.
struct Groups {
  int64_t size = 0;
  const int32_t* rows = nullptr;
  // Row i sums the gradient's entries order[starts[i]] to order[starts[i + 1] - 1], which rise, so
  // that no sum depends on how the work is divided. Both are null if row i is simply entry i.
  const uint32_t* starts = nullptr;
  const uint32_t* order = nullptr;
};

// Owns the memory behind a Groups, and keeps it for the next call: fresh pages cost more than a
// sort.
class Grouper {
 public:
  // Groups the ids in [low, high) and ignores all others.
  Groups Group(const int32_t* ids, int64_t count, uint32_t low, uint32_t high);

 private:
  int64_t Select(const int32_t* ids, int64_t count, uint32_t low, uint32_t range);
  int64_t GroupByCounting(int64_t count, uint32_t low, uint32_t range);
  int64_t GroupBySorting(int64_t count, uint32_t low, uint32_t range);

  std::vector<uint64_t> keys_, spare_keys_;  // (id - low) << 32 | position
  std::vector<uint32_t> counts_, starts_, order_;
  std::vector<int32_t> rows_;
};

// The groups of ids that are sorted and distinct already.
Groups AlreadyGrouped(const int32_t* ids, int64_t count, int64_t table_rows);

// parts + 1 bounds that cut the table into ranges with about as many ids each.
std::vector<uint32_t> SplitRows(const int32_t* ids, int64_t count, int64_t table_rows, int parts);

}  // namespace jaxsparse
