// Turns the gradients of pooled lookups into factored entries, without a row of values for each id.
#pragma once

#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "base/job.h"
#include "base/parallel.h"
#include "ops/features.h"

namespace jaxsparse {

// Describes one feature's gradient for its table. Row r of `values` is the gradient of the bag
// numbered first_bag + r.
struct PooledGradient {
  Bags bags;
  int64_t first_bag;
  Matrix values;
  bool mean;  // As in Placement.
};

// Sets jobs[i].grad to the sum of gradients[i], for each i below gradients.size(). A table has
// several gradients if features share it, or if several lookups preceded the step. They must have
// one dtype, and fewer than 2^31 ids and bags together. The entries point into the gradients' own
// arrays where they can, and otherwise into `memory`.
void FactorGradients(const std::vector<std::vector<PooledGradient>>& gradients,
                     std::vector<Job>& jobs, Buffer& memory, const Pool& pool);

}  // namespace jaxsparse
