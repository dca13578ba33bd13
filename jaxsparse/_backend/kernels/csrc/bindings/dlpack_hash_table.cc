// Defines the entry points that find and insert keys in a hash table whose memory belongs to
// another framework. See bindings/dlpack.h.
#include "bindings/dlpack.h"
#include "ops/hash_table.h"

namespace jaxsparse {
namespace {

HashTable HashTableOf(const Tensor* keys, const Tensor* stamps, int64_t capacity) {
  return {DataOf<uint32_t>(keys), DataOf<uint32_t>(stamps), static_cast<uint32_t>(keys->shape[0]),
          static_cast<uint32_t>(capacity)};
}

}  // namespace

#pragma GCC visibility push(default)

// Runs Find (ops/hash_table.h) on the table of `table_keys`, `stamps` and `capacity`.
extern "C" int64_t jaxsparse_dlpack_find(const Tensor* table_keys, const Tensor* stamps,
                                         const Tensor* keys, const Tensor* slots, int64_t capacity,
                                         HostLoop loop, int64_t threads) {
  return Guarded([&] {
    Find(HashTableOf(table_keys, stamps, capacity), DataOf<uint32_t>(keys), slots->Size(),
         DataOf<int32_t>(slots), PoolOf(loop, threads));
    return 0;
  });
}

// Runs Insert (ops/hash_table.h) on such a table, and returns the number of evictions.
extern "C" int64_t jaxsparse_dlpack_insert(const Tensor* table_keys, const Tensor* stamps,
                                           const Tensor* keys, const Tensor* wanted,
                                           const Tensor* slots, const Tensor* fresh,
                                           int64_t capacity, int64_t stamp, HostLoop loop,
                                           int64_t threads) {
  return Guarded([&] {
    return Insert(HashTableOf(table_keys, stamps, capacity), DataOf<uint32_t>(keys),
                  DataOf<bool>(wanted), slots->Size(), stamp, DataOf<int32_t>(slots),
                  DataOf<int32_t>(fresh), PoolOf(loop, threads));
  });
}

#pragma GCC visibility pop

}  // namespace jaxsparse
