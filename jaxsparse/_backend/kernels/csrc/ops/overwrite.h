// Replaces rows of a table of any dtype. _backend/xla/reference.py defines the operation in XLA.
#pragma once

#include <cstdint>

#include "base/parallel.h"

namespace jaxsparse {

// Describes `count` rows to replace in a table of `rows` rows. The rows are copied as plain bytes.
struct OverwriteTask {
  char* table;
  int64_t rows, row_bytes;
  const int32_t* ids;
  int64_t count;
  const char* values;
  bool shared;  // Whether `values` holds a single row for all ids, or one row for each.
};

// Copies a row of task.values to each row of task.table that task.ids names, in place. An id
// outside the table writes nothing, and a repeated id gets the last of its values.
void Overwrite(const OverwriteTask& task, const Pool& pool);

}  // namespace jaxsparse
