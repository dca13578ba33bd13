// Prefetches table rows, whose addresses the hardware cannot predict.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/buffer.h"
#include "base/matrix.h"

namespace jaxsparse {

// The prefetch distance, in bytes.
constexpr int64_t kBytesAhead = 2048;

// Names the cache that receives a line, as __builtin_prefetch numbers them. The L2 cache can have
// several times as many misses outstanding as the L1 cache.
enum Level { kSecondLevel = 2, kFirstLevel = 3 };

// Prefetches the cache line that lies `offset` bytes from `base`. The address need not be valid.
template <Level kLevel = kFirstLevel>
void Prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLevel);
  asm volatile("");  // Without this, GCC finds the function free of effects and drops its calls.
}

// Prefetches `row` of `table`. Neither needs to exist. Only the start of a long row is prefetched,
// since the hardware prefetcher then finds the rest.
template <Level kLevel = kFirstLevel>
void PrefetchRow(const Matrix& table, int64_t row) {
  const int64_t first = row * table.row_bytes, bytes = std::min(table.row_bytes, kBytesAhead);
  for (int64_t at = 0; at < bytes; at += kCacheLine) Prefetch<kLevel>(table.data, first + at);
  if (bytes % kCacheLine != 0 && bytes > 8) Prefetch<kLevel>(table.data, first + bytes - 1);
}

constexpr int64_t kFirstRowsPrefetched = 32;

// Prefetches the rows of the first ids in [begin, end), which no earlier iteration of a loop does.
inline void PrefetchFirstRows(const Matrix& table, const int32_t* ids, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < std::min(end, begin + kFirstRowsPrefetched); ++i) {
    PrefetchRow<kSecondLevel>(table, ids[i]);
  }
}

// Returns the prefetch distance for scattered rows of `table`, in rows.
inline int64_t RowsAhead(const Matrix& table) {
  return std::clamp<int64_t>(kBytesAhead / (table.width * SizeOf(table.type)), 1, 24);
}

}  // namespace jaxsparse
