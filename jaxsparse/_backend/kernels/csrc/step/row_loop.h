// The loop over touched rows, compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "base/job.h"
#include "step/group.h"

namespace jaxsparse {

// Groups begin to end of one job. Group 0 goes to slot `first_slot` of the outputs.
struct Chunk {
  const Job* job;
  Groups groups;
  int64_t first_slot, begin, end;
};

int64_t ScratchBytes(const Job& job);

// It allocates nothing, so a step that has begun to write cannot fail.
void StepChunk(const Chunk& chunk, const Buffer& scratch);

}  // namespace jaxsparse
