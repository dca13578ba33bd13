// Replacing rows of any type. xla.py defines it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "prefetch.h"

namespace jaxsparse {

// Copies a row of `values` to each of `ids` that is in the table. If `shared`, it has one for all.
inline void Overwrite(char* table, int64_t rows, int64_t row_bytes, const int32_t* ids,
                      int64_t count, const char* values, bool shared) {
  // Most ids may be padding, so the rest are listed, to know which rows come next.
  constexpr int64_t kListed = 256, kAhead = 16;
  int64_t places[kListed];
  for (int64_t next = 0; next < count;) {
    int64_t size = 0;
    for (; next < count && size < kListed; ++next) {
      places[size] = next;
      size += static_cast<uint64_t>(ids[next]) < static_cast<uint64_t>(rows);
    }
    for (int64_t i = -kAhead; i < size; ++i) {
      if (i + kAhead < size) {
        const int64_t first = ids[places[i + kAhead]] * row_bytes;
        for (int64_t at = 0; at < std::min(row_bytes, kBytesAhead); at += kCacheLine) {
          Prefetch<kSecondLevel>(table, first + at);
        }
      }
      if (i < 0) continue;
      const char* row = values + (shared ? 0 : places[i] * row_bytes);
      std::memcpy(table + ids[places[i]] * row_bytes, row, row_bytes);
    }
  }
}

}  // namespace jaxsparse
