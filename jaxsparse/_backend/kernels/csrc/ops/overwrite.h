// Replacing rows of any type. xla.py defines it.
#pragma once

#include <cstdint>

#include "base/parallel.h"

namespace jaxsparse {

struct Overwriting {
  char* table;
  int64_t rows, row_bytes;
  const int32_t* ids;
  int64_t count;
  const char* values;
  bool shared;  // Whether `values` has one row for all ids.
};

// Copies a row of `values` to each of `ids` that is in the table. A repeated id gets its last.
void Overwrite(const Overwriting& task, const Pool& pool);

}  // namespace jaxsparse
