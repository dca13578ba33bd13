// Sums the entries of very frequent rows in pieces, so that one row cannot hold up a whole step.
//
// Under a Zipf law the most frequent id has a tenth of a batch. Its run is cut into pieces of a
// fixed length, which any threads sum, and the row is then stepped on the sums of its pieces. Every
// pool cuts a run alike, also one of a single thread, so results do not depend on the thread count.
#pragma once

#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "base/job.h"
#include "step/group.h"
#include "step/row_loop.h"

namespace jaxsparse {

// Returns the numbers of the groups that are to be summed in pieces, in increasing order.
std::vector<int64_t> FindHotRows(const Job& job, const Groups& groups);

// Holds the partial sums of one such row. It must not move once it is built.
class HotRow {
 public:
  // Allocates the sums for the group numbered `number`.
  HotRow(const Job& job, const Groups& groups, int64_t number);
  HotRow(const HotRow&) = delete;

  int64_t Pieces() const { return order_.size(); }
  void SumPiece(int64_t piece) const;

  // Returns the task that steps the row, once all its pieces are summed.
  Chunk Step(int64_t result_row) const;

 private:
  template <class T>
  void SumPieceAs(const Runs& piece, T* sum) const;

  const Matrix values_;
  const Runs run_;
  const int32_t* const row_;
  Job job_;  // The row's job, with the partial sums as its gradient.
  Buffer sums_;
  std::vector<uint32_t> order_;
  uint32_t starts_[2] = {};
};

}  // namespace jaxsparse
