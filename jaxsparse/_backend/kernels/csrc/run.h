// Dividing jobs among threads.
#pragma once

#include <cstdint>
#include <vector>

#include "job.h"
#include "parallel.h"

namespace jaxsparse {

// Groups every job's ids, then steps every job's rows. No two jobs may write the same memory. If
// memory runs out it throws std::bad_alloc, and has written nothing.
void Run(const std::vector<Job>& jobs, const Pool& pool);

// Entries turned into bags of their values' rows, one for each distinct id: summing those bags
// coalesces the entries. Each array has room for as many elements as there are entries, and
// `offsets` for one more.
struct Transposed {
  int64_t* rows;
  int32_t *offsets, *sources;
  void* weights;
};

// Returns the number of distinct ids. `entries.source` may be `out.sources`.
int64_t Transpose(const Entries& entries, int64_t table_rows, const Transposed& out,
                  const Pool& pool);

}  // namespace jaxsparse
