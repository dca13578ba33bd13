// The hash table of an id map. _backend/hash_table.py defines it.
#pragma once

#include <cstdint>

#include "base/parallel.h"

namespace jaxsparse {

struct HashTable {
  uint32_t* keys;  // Two words a slot.
  uint32_t* stamps;
  uint32_t buckets, capacity;
};

// Writes the slot of each of `count` keys, or -1.
void Find(const HashTable& table, const uint32_t* keys, int64_t count, int32_t* slots,
          const Pool& pool);

// Returns the number of evictions.
uint32_t Insert(const HashTable& table, const uint32_t* keys, const bool* wanted, int64_t count,
                uint32_t stamp, int32_t* slots, int32_t* fresh, const Pool& pool);

}  // namespace jaxsparse
