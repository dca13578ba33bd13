// Replacing rows of any type. xla.py defines it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace jaxsparse {

// Copies a row of `values` to each of `ids` that is in the table. If `shared`, it has one for all.
inline void Overwrite(char* table, int64_t rows, int64_t row_bytes, const int32_t* ids,
                      int64_t count, const char* values, bool shared) {
  for (int64_t i = 0; i < count; ++i) {
    if (ids[i] < 0 || ids[i] >= rows) continue;
    std::memcpy(table + ids[i] * row_bytes, values + (shared ? 0 : i * row_bytes), row_bytes);
  }
}

}  // namespace jaxsparse
