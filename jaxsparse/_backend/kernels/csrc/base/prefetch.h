// Asking for memory before it is needed.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/buffer.h"
#include "base/matrix.h"

namespace jaxsparse {

constexpr int64_t kBytesAhead = 2048;

// Where a line is wanted, as __builtin_prefetch numbers it. The second-level cache can wait for
// several times as many lines at once as the first.
enum Level { kSecondLevel = 2, kFirstLevel = 3 };

// Asks for the line that lies `offset` bytes from `base`, which need not be anybody's memory.
template <Level kLevel = kFirstLevel>
void Prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLevel);
  asm volatile("");  // Or else GCC finds that this function does nothing, and drops its calls.
}

// The row need not exist. Only the start of a long one is asked for: the hardware finds the rest.
template <Level kLevel = kFirstLevel>
void PrefetchRow(const Matrix& table, int64_t row) {
  const int64_t first = row * table.row_bytes, bytes = std::min(table.row_bytes, kBytesAhead);
  for (int64_t at = 0; at < bytes; at += kCacheLine) Prefetch<kLevel>(table.data, first + at);
  if (bytes % kCacheLine != 0 && bytes > 8) Prefetch<kLevel>(table.data, first + bytes - 1);
}

// How many scattered rows early to ask for memory.
inline int64_t RowsAhead(const Matrix& table) {
  return std::clamp<int64_t>(kBytesAhead / (table.width * SizeOf(table.type)), 1, 24);
}

}  // namespace jaxsparse
