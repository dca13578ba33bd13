#include "hash_table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "instruction_set.h"
#include "prefetch.h"
#include "scramble.h"

namespace jaxsparse {
namespace {

constexpr uint32_t kWidth = 16, kOldest = 1u << 31;
constexpr int64_t kKeyBytes = 8, kBucketBytes = kWidth * kKeyBytes;
constexpr int64_t kAhead = 16;  // How many keys early to ask for their buckets.

// The first slot of each of a key's two buckets.
using Buckets = std::array<uint32_t, 2>;

Buckets BucketsOf(const HashTable& table, const uint32_t* key) {
  const uint32_t count = table.buckets, mixed = Scramble(key[0] ^ Scramble(key[1] + kGolden));
  const uint32_t first = mixed % count;
  const uint32_t second =
      first + 1 + Scramble((key[1] ^ mixed) + kGolden) % std::max(count - 1, 1u);
  return {first * kWidth, (second < count ? second : second - count) * kWidth};
}

void PrefetchKeys(const HashTable& table, const Buckets& buckets) {
  for (const uint32_t first : buckets) {
    Prefetch<kSecondLevel>(table.keys, first * kKeyBytes);
    Prefetch<kSecondLevel>(table.keys, first * kKeyBytes + kCacheLine);
  }
}

uint64_t KeyAt(const uint32_t* keys, int64_t i) {
  uint64_t key;
  std::memcpy(&key, keys + 2 * i, sizeof key);
  return key;
}

int32_t SlotOf(const HashTable& table, uint64_t key, const Buckets& buckets) {
  int64_t found = -1;
  for (const int64_t first : buckets) {
    if (key == 0) {  // Free slots hold zeros too. No other key needs the stamps' cache lines.
      for (int64_t slot = first; slot < first + kWidth; ++slot) {
        if (KeyAt(table.keys, slot) == 0 && table.stamps[slot] != 0) found = slot;
      }
      continue;
    }
    uint64_t matches = 0;
#pragma omp simd reduction(| : matches)
    for (int64_t i = 0; i < kWidth; ++i) {
      matches |= KeyAt(table.keys, first + i) == key ? i + 1 : 0;
    }
    found = std::max<int64_t>(found, matches ? first + matches - 1 : -1);
  }
  return found < table.capacity ? found : -1;
}

void FindStretch(const HashTable table, const uint32_t* keys, int64_t count, int32_t* slots) {
  Buckets coming[kAhead];
  for (int64_t i = -kAhead; i < count; ++i) {
    Buckets& buckets = coming[(i + kAhead) % kAhead];
    if (i >= 0) slots[i] = SlotOf(table, KeyAt(keys, i), buckets);
    if (i + kAhead < count)
      PrefetchKeys(table, buckets = BucketsOf(table, keys + 2 * (i + kAhead)));
  }
}

// The slot that a new key takes, or -1 if all belong to this call.
int32_t BestSlot(const HashTable& table, const Buckets& buckets, uint32_t stamp) {
  uint32_t highest = 0;
  int32_t best = -1;
  for (const uint32_t first : buckets) {
    const uint32_t* stamps = table.stamps + first;
    const uint32_t size = std::min(kWidth, table.capacity - first);
    const uint32_t free = std::count(stamps, stamps + size, 0u);
    for (uint32_t i = 0; i < size; ++i) {
      const uint32_t score = stamps[i] == 0 ? kOldest + free : std::min(stamp - stamps[i], kOldest);
      best = score > highest ? first + i : best;
      highest = std::max(highest, score);
    }
  }
  return best;
}

// Gives slots, in order, to the keys at the places `missing`. Returns the number of evictions.
uint32_t Place(const HashTable table, const uint32_t* keys, const int32_t* missing, int64_t count,
               uint32_t stamp, int32_t* slots, int32_t* fresh) {
  uint32_t evictions = 0;
  for (int64_t turn = 0; turn < count; ++turn) {
    const Buckets coming =
        BucketsOf(table, keys + 2ll * missing[std::min(turn + kAhead, count - 1)]);
    PrefetchKeys(table, coming);
    for (const uint32_t first : coming) Prefetch(table.stamps, first * sizeof(uint32_t));
    const int64_t i = missing[turn];
    const Buckets buckets = BucketsOf(table, keys + 2 * i);
    if ((slots[i] = SlotOf(table, KeyAt(keys, i), buckets)) >= 0) continue;
    const int64_t slot = slots[i] = fresh[i] = BestSlot(table, buckets, stamp);
    if (slot < 0) continue;
    evictions += table.stamps[slot] != 0;
    table.stamps[slot] = stamp;
    std::copy_n(keys + 2 * i, 2, table.keys + 2 * slot);
  }
  return evictions;
}

}  // namespace

void Find(const HashTable& table, const uint32_t* keys, int64_t count, int32_t* slots,
          const Pool& pool) {
  const auto find = Vectorized<FindStretch>();
  ForEachStretch(pool, count, count * kBucketBytes, [&](int64_t begin, int64_t end) {
    find(table, keys + 2 * begin, end - begin, slots + begin);
  });
}

uint32_t Insert(const HashTable& table, const uint32_t* keys, const bool* wanted, int64_t count,
                uint32_t stamp, int32_t* slots, int32_t* fresh, const Pool& pool) {
  Find(table, keys, count, slots, pool);
  std::fill_n(fresh, count, -1);
  std::vector<int32_t> missing;
  for (int64_t i = 0; i < count; ++i) {
    Prefetch(table.stamps, slots[std::min(i + 4 * kAhead, count - 1)] * sizeof(uint32_t));
    if (!wanted[i]) {
      slots[i] = -1;
    } else if (slots[i] >= 0) {
      table.stamps[slots[i]] = stamp;
    } else {
      missing.push_back(i);
    }
  }
  return Vectorized<Place>()(table, keys, missing.data(), missing.size(), stamp, slots, fresh);
}

}  // namespace jaxsparse
