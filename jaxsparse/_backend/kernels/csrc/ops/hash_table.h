// Finds and inserts keys in the hash table of an id map. _backend/hash_table.py describes the table
// and defines both operations in XLA, and these kernels give the same slots.
#pragma once

#include <cstdint>

#include "base/parallel.h"

namespace jaxsparse {

// Views the arrays of a hash table. A hash slot's number is the table row of the key that it holds.
struct HashTable {
  uint32_t* keys;              // Two words for each slot, the low word first.
  uint32_t* stamps;            // When each slot was last used, or 0 if it is free.
  uint32_t buckets, capacity;  // Slots from `capacity` on are never used.
};

// Looks up `count` keys of two words each, and writes to `slots` each key's slot, or -1 if absent.
void Find(const HashTable& table, const uint32_t* keys, int64_t count, int32_t* slots,
          const Pool& pool);

// Finds or assigns a slot for each of `count` keys whose `wanted` flag is set, and marks that slot
// with `stamp`, which must not be 0. Returns the number of keys that were evicted.
// - slots[i] receives the slot of key i, or -1 if the key is not wanted or found no room.
// - fresh[i] receives the same slot if occurrence i was the one to claim it, and otherwise -1.
uint32_t Insert(const HashTable& table, const uint32_t* keys, const bool* wanted, int64_t count,
                uint32_t stamp, int32_t* slots, int32_t* fresh, const Pool& pool);

}  // namespace jaxsparse
