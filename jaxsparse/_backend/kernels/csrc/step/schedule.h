// Dividing jobs among threads.
#pragma once

#include <cstdint>
#include <vector>

#include "base/job.h"
#include "base/parallel.h"

namespace jaxsparse {

// Groups every job's ids, then steps every job's rows. No two jobs may write the same memory. If
// memory runs out it throws std::bad_alloc, and has written nothing.
//
// Returns how many rows each job touches. If a result has too few slots for that, nothing is
// written.
std::vector<int64_t> Run(const std::vector<Job>& jobs, const Pool& pool);

}  // namespace jaxsparse
