// Steps a range of one job's touched rows on one thread. The loop is compiled once for each
// instruction set.
#pragma once

#include <cstdint>

#include "base/job.h"
#include "step/group.h"

namespace jaxsparse {

// Describes one task of a step: the groups numbered [begin, end) of one job. Group i goes to row
// first_result_row + i of the job's result.
struct Chunk {
  const Job* job;
  Groups groups;
  int64_t first_result_row, begin, end;
};

// Returns how many bytes of scratch memory StepChunk needs for any chunk of `job`.
int64_t ScratchBytes(const Job& job);

// Sums the gradient of each row of `chunk`, applies the rule, and writes the state and the job's
// output. `scratch` must have ScratchBytes(*chunk.job) reserved. Nothing is allocated here, so a
// step that has begun to write cannot fail.
void StepChunk(const Chunk& chunk, const Buffer& scratch);

}  // namespace jaxsparse
