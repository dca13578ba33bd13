// Dividing jobs among threads.
#pragma once

#include <vector>

#include "job.h"
#include "parallel.h"

namespace jaxsparse {

// Groups every job's ids, then steps every job's rows. No two jobs may write the same memory.
void Run(const std::vector<Job>& jobs, const Pool& pool);

}  // namespace jaxsparse
