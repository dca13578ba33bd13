// Deals ids out to ranges of a table's rows, so that each range can go to a thread of its own.
#pragma once

#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "base/parallel.h"

namespace jaxsparse {

// Stands for one id of a range. The upper word is the id's offset within the range. The lower word
// is a payload that travels with it: the id's position, or the row of values that belongs to it.
using Key = uint64_t;

// With up to this many ranges, each thread can pick its own ids out of all of them in less time
// than the two parallel loops of Deal take.
constexpr int64_t kMostScannedParts = 4;

// Returns parts + 1 bounds, from 0 to `table_rows`, that divide a table into ranges with about
// equally many of the `count` `ids` in each. The bounds are estimated from a sample. A row that has
// more than a range's share of the ids gets a range to itself.
std::vector<uint32_t> SplitRows(const int32_t* ids, int64_t count, int64_t table_rows, int parts);

// Holds the ids of one table, and after Deal the keys of each range, in the order of the ids.
class Partition {
 public:
  // Describes the work, and reserves room for it in `memory`. `payloads` has one for each id, or is
  // null to use the positions. An id outside all ranges is dropped.
  Partition(const int32_t* ids, const int32_t* payloads, int64_t count,
            const std::vector<uint32_t>& bounds, Buffer& memory);

  // Fills all `partitions`, reading each id once on one of the threads of `pool`.
  static void Deal(std::vector<Partition>& partitions, const Pool& pool);

  // Returns the keys of the range numbered `part`, which the caller may overwrite.
  Key* Keys(int64_t part) const { return keys_ + starts_[part]; }
  int64_t Size(int64_t part) const { return starts_[part + 1] - starts_[part]; }

 private:
  // The ids are cut into as many blocks as there are ranges, and each block is one task.
  int64_t Begin(int64_t block) const { return count_ * block / parts_; }
  uint32_t* Cursors(int64_t block) { return cursors_.data() + block * pitch_; }
  void Count(int64_t block);
  void Place();
  void Scatter(int64_t block);

  const int32_t *ids_, *payloads_;
  int64_t count_, parts_;
  int64_t pitch_;  // Keeps the cursors of two blocks out of one cache line.
  // The first row of each range, and then of the padding, filled up to a power of two.
  std::vector<uint32_t> bounds_;
  // For each block and range: first the number of its ids, and then where their next key goes.
  std::vector<uint32_t> cursors_;
  std::vector<uint32_t> starts_;
  Key* keys_;
  uint16_t* part_of_;  // The range of each id.
};

}  // namespace jaxsparse
