// Implements step/group.h, with a counting sort for dense ranges of ids and a radix sort otherwise.
// Both sorts are stable.
//
// The loops that filter store first and then advance conditionally, because a branch on the ids
// could not be predicted. Such a loop may write one element past its result.
#include "step/group.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/prefetch.h"

namespace jaxsparse {
namespace {

// Points to the outputs of a sort, which become the fields of Groups and Runs with the same names.
struct Sorted {
  int32_t* rows;
  uint32_t *starts, *order;
};

int BitWidth(uint64_t x) { return x == 0 ? 0 : 64 - __builtin_clzll(x); }

// Writes a key for each entry i whose id is in [low, low + range), with payload(i) as its payload.
// Returns the number of keys.
template <class Payload>
int64_t Select(const Entries& entries, uint32_t low, uint32_t range, Payload payload, Key* keys) {
  const int32_t* ids = entries.ids;
  int64_t kept = 0;
  for (int64_t i = 0, count = entries.count; i < count; ++i) {
    const uint64_t offset = static_cast<uint32_t>(ids[i]) - low;
    keys[kept] = offset << 32 | static_cast<uint32_t>(payload(i));
    kept += offset < range;
  }
  return kept;
}

// Sorts the `count` `keys` into `out`, with one counter for each row of the range.
// Returns the number of distinct rows.
int64_t CountingSort(Key* keys, int64_t count, uint32_t low, uint32_t range, SortMemory& scratch,
                     Sorted out) {
  uint32_t* next = scratch.counts.Reserve<uint32_t>(range);
  std::fill_n(next, range, 0);
  for (int64_t i = 0; i < count; ++i) ++next[keys[i] >> 32];
  int64_t size = 0;
  for (uint32_t offset = 0, start = 0; offset < range; ++offset) {
    const uint32_t repeats = std::exchange(next[offset], start);
    out.rows[size] = low + offset, out.starts[size] = start;
    size += repeats > 0, start += repeats;
  }
  for (int64_t i = 0; i < count; ++i) {
    uint32_t* place = out.order + next[keys[i] >> 32]++;
    __builtin_prefetch(place);  // Otherwise stores that miss the cache wait for each other.
    *place = keys[i];
  }
  return size;
}

// Does the same as CountingSort, in several passes, starting with the least significant digit.
int64_t RadixSort(Key* keys, int64_t count, uint32_t low, uint32_t range, SortMemory& scratch,
                  Sorted out) {
  if (count == 0) return 0;
  const int bits = std::max(BitWidth(range - 1), 1), widest = std::clamp(BitWidth(count), 6, 12);
  const int passes = (bits + widest - 1) / widest, digit_bits = (bits + passes - 1) / passes;
  const uint32_t digits = 1u << digit_bits;
  Key *from = keys, *to = scratch.spare_keys.Reserve<Key>(count);
  uint32_t *next = scratch.counts.Reserve<uint32_t>(2 * digits), *following = next + digits;
  for (int pass = 0, shift = 32; pass < passes; ++pass, shift += digit_bits, std::swap(from, to)) {
    // The order of the keys does not change their digits' counts, so one loop counts for two
    // passes. A frequent id makes each increment wait for the last, and two counters wait together.
    if (pass % 2 == 0) {
      std::fill_n(next, 2 * digits, 0);
      for (int64_t i = 0; i < count; ++i) {
        const Key rest = from[i] >> shift;
        ++next[rest & (digits - 1)], ++following[rest >> digit_bits & (digits - 1)];
      }
    }
    uint32_t* places = pass % 2 == 0 ? next : following;
    std::exclusive_scan(places, places + digits, places, 0u);
    for (int64_t i = 0; i < count; ++i) {
      const Key key = from[i];
      Key* place = to + places[key >> shift & (digits - 1)]++;
      Prefetch(place, kCacheLine);  // The line that this digit fills next.
      *place = key;
    }
  }
  uint32_t previous = range;
  int64_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t offset = from[i] >> 32;
    out.order[i] = from[i], out.rows[size] = low + offset, out.starts[size] = i;
    size += offset != std::exchange(previous, offset);
  }
  return size;
}

// Returns the weights in sorted order, stored in `memory`. `order` arrives holding the entries'
// positions, and leaves holding their rows of the values.
template <class T>
const T* SortWeights(const Entries& entries, uint32_t* order, int64_t count, Buffer& memory) {
  const T* weights = RowOf(entries.weights, 0, Full<T>{});
  T* sorted = memory.Reserve<T>(count);
  for (int64_t i = 0; i < count; ++i) {
    sorted[i] = weights[order[i]];
    if (entries.source) order[i] = entries.source[order[i]];
  }
  return sorted;
}

}  // namespace

Groups Group(const Entries& entries, uint32_t low, uint32_t high, SortMemory& scratch,
             GroupMemory& memory) {
  Key* keys = scratch.keys.Reserve<Key>(entries.count);
  const int32_t* payloads = PayloadsOf(entries);
  const auto position = [](int64_t i) { return i; };
  const auto payload = [payloads](int64_t i) { return payloads[i]; };
  const int64_t kept = payloads ? Select(entries, low, high - low, payload, keys)
                                : Select(entries, low, high - low, position, keys);
  return GroupKeys(entries, keys, kept, low, high, scratch, memory);
}

Groups GroupKeys(const Entries& entries, Key* keys, int64_t kept, uint32_t low, uint32_t high,
                 SortMemory& scratch, GroupMemory& memory) {
  const uint32_t range = high - low;
  const Sorted out{memory.rows.Reserve<int32_t>(kept + 1),
                   memory.starts.Reserve<uint32_t>(kept + 1), memory.order.Reserve<uint32_t>(kept)};
  const bool crowded = range <= 2 * kept && range <= 1 << 17;
  const int64_t size = (crowded ? CountingSort : RadixSort)(keys, kept, low, range, scratch, out);
  out.starts[size] = kept;

  Groups groups{out.rows, {size, out.starts, out.order, nullptr, kept}};
  if (entries.weights.data && entries.weights.type == Type::kF64) {
    groups.runs.weights = SortWeights<double>(entries, out.order, kept, memory.weights);
  } else if (entries.weights.data) {
    groups.runs.weights = SortWeights<float>(entries, out.order, kept, memory.weights);
  }
  return groups;
}

Groups AlreadyGrouped(const Entries& entries, int64_t table_rows) {
  const auto outside = [table_rows](int32_t id) { return id < 0 || id >= table_rows; };
  const int64_t size =
      std::find_if(entries.ids, entries.ids + entries.count, outside) - entries.ids;
  return {entries.ids, {size, nullptr, nullptr, nullptr, size}};
}

}  // namespace jaxsparse
