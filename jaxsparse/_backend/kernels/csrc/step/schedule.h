// Runs the steps of several tables together, dividing the work among threads.
#pragma once

#include <cstdint>
#include <vector>

#include "base/job.h"
#include "base/parallel.h"

namespace jaxsparse {

// Groups the ids of all `jobs`, and then steps their rows on the threads of `pool`. No two jobs may
// write the same memory. If memory runs out, it throws std::bad_alloc before writing anything.
//
// Returns the number of distinct rows that each job touches. If any job's `result` has fewer rows
// than that, nothing is written for any job.
std::vector<int64_t> Run(const std::vector<Job>& jobs, const Pool& pool);

}  // namespace jaxsparse
