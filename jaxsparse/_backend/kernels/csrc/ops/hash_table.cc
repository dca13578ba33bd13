// Implements the hash table of ops/hash_table.h. The loops over a bucket are free of branches, and
// are only partly unrolled, so that compilers vectorize them.
#include "ops/hash_table.h"

#include <algorithm>
#include <array>

#include "base/instruction_set.h"
#include "base/prefetch.h"
#include "base/scramble.h"
#include "base/select.h"

namespace jaxsparse {
namespace {

// Ages above kOldest count alike, which leaves the higher scores in BestSlot for free slots.
constexpr uint32_t kBucketSlots = 16, kOldest = 1u << 31;
constexpr int64_t kKeyBytes = 8, kBucketBytes = kBucketSlots * kKeyBytes;
constexpr int64_t kAhead = 64;    // The prefetch distance, in keys.
constexpr int64_t kBlock = 1024;  // How many keys to hash at once.

// Both 32-bit words of a key. A loop that read them with memcpy would not be vectorized.
typedef uint64_t Key __attribute__((may_alias, aligned(4)));

uint64_t KeyAt(const uint32_t* keys, int64_t i) { return reinterpret_cast<const Key*>(keys)[i]; }

// Computes remainders by Barrett reduction, since there is no vector instruction to divide
// integers. Of(x) is x % divisor. Once(x) is the same for an x below twice the divisor.
struct Modulus {
  const uint32_t divisor, inverse = UINT32_MAX / divisor;

  uint32_t Of(uint32_t x) const { return Once(x - (uint64_t{x} * inverse >> 32) * divisor); }
  uint32_t Once(uint32_t below_twice) const { return std::min(below_twice, below_twice - divisor); }
};

// The first slot of each of a key's two buckets.
using Buckets = std::array<uint32_t, 2>;

// Calls visit(i, buckets) for each of `count` keys, in order. kAhead keys earlier it calls
// prefetch(first slot) for both of that key's buckets. The hash is a stored format, and must match
// _backend/hash_table.py.
template <class PrefetchBucket, class Visit>
void ForEachKey(const HashTable& table, const uint32_t* keys, int64_t count,
                const PrefetchBucket& prefetch, const Visit& visit) {
  const Modulus all{table.buckets}, others{std::max(table.buckets - 1, 1u)};
  uint32_t firsts[kBlock + kAhead], seconds[kBlock + kAhead];
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t hashed = std::min(kBlock + kAhead, count - start);
    for (int64_t i = 0; i < hashed; ++i) {
      const uint32_t low = keys[2 * (start + i)], high = keys[2 * (start + i) + 1];
      const uint32_t mixed = Scramble(low ^ Scramble(high + kGolden)), first = all.Of(mixed);
      firsts[i] = first * kBucketSlots;
      seconds[i] =
          all.Once(first + 1 + others.Of(Scramble((high ^ mixed) + kGolden))) * kBucketSlots;
    }
    for (int64_t i = start == 0 ? -kAhead : 0; i < std::min(kBlock, hashed); ++i) {
      if (i + kAhead < hashed) {
        prefetch(firsts[i + kAhead]);
        prefetch(seconds[i + kAhead]);
      }
      if (i >= 0) visit(start + i, Buckets{firsts[i], seconds[i]});
    }
  }
}

void PrefetchKeys(const HashTable& table, uint32_t first) {
  Prefetch<kSecondLevel>(table.keys, first * kKeyBytes);
  Prefetch<kSecondLevel>(table.keys, first * kKeyBytes + kCacheLine);
}

void PrefetchStamps(const HashTable& table, int64_t slot) {
  Prefetch<kSecondLevel>(table.stamps, slot * sizeof(uint32_t));
}

// Reads a stamp atomically, because threads that meet the same key read and write its stamp at
// once.
uint32_t StampAt(const HashTable& table, int64_t slot) {
  return __atomic_load_n(table.stamps + slot, __ATOMIC_RELAXED);
}

// Returns the slot of the key 0, or -1. Free slots hold zeros too, and only their stamps tell them
// apart, so this is the one key whose lookup reads the stamps.
int64_t SlotOfZero(const HashTable& table, const Buckets& buckets) {
  for (const int64_t first : buckets) {
    for (int64_t slot = first; slot < first + kBucketSlots; ++slot) {
      if (KeyAt(table.keys, slot) == 0 && StampAt(table, slot) != 0) return slot;
    }
  }
  return -1;
}

// Returns the slot of `key` within its `buckets`, or -1 if the key is absent.
int32_t SlotOf(const HashTable& table, uint64_t key, const Buckets& buckets) {
  const int64_t first = buckets[0], second = buckets[1];
  int64_t match = 0;  // The slot plus one, or 0 for no match.
#pragma GCC unroll 2
  for (int64_t i = 0; i < kBucketSlots; ++i) {
    match |= -int64_t{KeyAt(table.keys, first + i) == key} & (first + i + 1);
    match |= -int64_t{KeyAt(table.keys, second + i) == key} & (second + i + 1);
  }
  const int64_t slot = key == 0 ? SlotOfZero(table, buckets) : match - 1;
  return slot < table.capacity ? slot : -1;
}

void FindRange(const HashTable table, const uint32_t* keys, int64_t count, int32_t* slots) {
  ForEachKey(
      table, keys, count, [&](uint32_t first) { PrefetchKeys(table, first); },
      [&](int64_t i, const Buckets& buckets) {
        slots[i] = SlotOf(table, KeyAt(keys, i), buckets);
      });
}

// Sets slots[i] to -1 for each key that is not `wanted`, and gives `stamp` to the remaining slots.
void StampFound(const HashTable table, const bool* wanted, int64_t count, uint32_t stamp,
                int32_t* slots) {
  for (int64_t i = 0; i < count; ++i) slots[i] |= wanted[i] - 1;
  // Rewriting a frequent key's stamp would pull its cache line away from the other cores. Such
  // writes go to `spare`, since a branch around them could not be predicted.
  uint32_t spare = stamp;
  for (int64_t i = 0; i < count; ++i) {
    PrefetchStamps(table, slots[std::min(i + 2 * kAhead, count - 1)]);
    uint32_t* const targets[] = {&spare, table.stamps + std::max(slots[i], 0)};
    const bool is_stale = (slots[i] >= 0) & (StampAt(table, std::max(slots[i], 0)) != stamp);
    __atomic_store_n(targets[is_stale], stamp, __ATOMIC_RELAXED);
  }
}

// Returns the slot that a new key takes: a free slot of the emptier bucket, or else the slot with
// the oldest stamp. Returns -1 if every slot of both buckets carries this call's `stamp`.
int32_t BestSlot(const HashTable& table, const Buckets& buckets, uint32_t stamp) {
  // The upper word is the score. The lower word is the complement of the position, so that ties go
  // to the earliest slot.
  uint64_t best = 0;
  for (uint32_t side = 0; side < 2; ++side) {
    const uint32_t* stamps = table.stamps + buckets[side];
    const uint32_t size = table.capacity - buckets[side];
    uint32_t free = 0;
#pragma GCC unroll 2
    for (uint32_t i = 0; i < kBucketSlots; ++i) free += (stamps[i] == 0) & (i < size);
#pragma GCC unroll 2
    for (uint32_t i = 0; i < kBucketSlots; ++i) {
      const uint32_t age = std::min(stamp - stamps[i], kOldest);
      const uint64_t score = (stamps[i] == 0 ? kOldest + free : age) & -uint32_t{i < size};
      best = std::max(best, score << 32 | ~(side * kBucketSlots + i));
    }
  }
  const uint32_t place = ~best;
  return best >> 32 ? buckets[place / kBucketSlots] + place % kBucketSlots : -1;
}

// Gives a slot to each wanted key that has none, and returns the number of evictions. It runs on
// one thread, in order, because a key's slot depends on the keys before it.
uint32_t PlaceMissing(const HashTable table, const uint32_t* keys, const bool* wanted,
                      int64_t count, uint32_t stamp, int32_t* slots, int32_t* fresh) {
  uint32_t evictions = 0, missing[2 * kBlock];
  const auto* flags = reinterpret_cast<const unsigned char*>(wanted);  // GCC cannot vectorize bool.
  const auto is_missing = [&](int64_t i) { return (flags[i] != 0) & (slots[i] < 0); };
  ForEachSelection<kBlock>(count, is_missing, [&](const int64_t* positions, int64_t size) {
    for (int64_t i = 0; i < size; ++i) std::copy_n(keys + 2 * positions[i], 2, missing + 2 * i);
    const auto prefetch = [&](uint32_t first) {
      PrefetchKeys(table, first);
      PrefetchStamps(table, first);
    };
    ForEachKey(table, missing, size, prefetch, [&](int64_t turn, const Buckets& buckets) {
      const int64_t i = positions[turn];
      // A repeated key finds the slot that its first occurrence was given.
      if ((slots[i] = SlotOf(table, KeyAt(missing, turn), buckets)) >= 0) return;
      const int64_t slot = slots[i] = fresh[i] = BestSlot(table, buckets, stamp);
      if (slot < 0) return;
      evictions += table.stamps[slot] != 0;
      table.stamps[slot] = stamp;
      std::copy_n(missing + 2 * turn, 2, table.keys + 2 * slot);
    });
  });
  return evictions;
}

}  // namespace

void Find(const HashTable& table, const uint32_t* keys, int64_t count, int32_t* slots,
          const Pool& pool) {
  const auto find = Vectorized<FindRange>();
  ForEachRange(pool, count, count * kBucketBytes, [&](int64_t begin, int64_t end) {
    find(table, keys + 2 * begin, end - begin, slots + begin);
  });
}

uint32_t Insert(const HashTable& table, const uint32_t* keys, const bool* wanted, int64_t count,
                uint32_t stamp, int32_t* slots, int32_t* fresh, const Pool& pool) {
  const auto find = Vectorized<FindRange>();
  ForEachRange(pool, count, count * kBucketBytes, [&](int64_t begin, int64_t end) {
    find(table, keys + 2 * begin, end - begin, slots + begin);
    StampFound(table, wanted + begin, end - begin, stamp, slots + begin);
    std::fill(fresh + begin, fresh + end, -1);
  });
  return Vectorized<PlaceMissing>()(table, keys, wanted, count, stamp, slots, fresh);
}

}  // namespace jaxsparse
