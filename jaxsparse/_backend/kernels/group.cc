#include "group.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace jaxsparse {
namespace {

template <class T>
T* AtLeast(std::vector<T>& buffer, int64_t size) {
  if (static_cast<int64_t>(buffer.size()) < size) buffer.resize(size);
  return buffer.data();
}

int BitWidth(uint64_t x) { return x == 0 ? 0 : 64 - __builtin_clzll(x); }

}  // namespace

Groups Grouper::Group(const int32_t* ids, int64_t count, uint32_t low, uint32_t high) {
  const uint32_t range = high - low;
  const int64_t kept = Select(ids, count, low, range);
  AtLeast(order_, kept), AtLeast(rows_, kept + 1), AtLeast(starts_, kept + 1);
  const bool crowded = range <= 2 * kept && range <= 1 << 17;
  const int64_t size =
      crowded ? GroupByCounting(kept, low, range) : GroupBySorting(kept, low, range);
  starts_[size] = kept;
  return {size, rows_.data(), starts_.data(), order_.data()};
}

// The loops below store first and advance conditionally, since their branches cannot be predicted.
int64_t Grouper::Select(const int32_t* ids, int64_t count, uint32_t low, uint32_t range) {
  uint64_t* keys = AtLeast(keys_, count);
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t offset = static_cast<uint32_t>(ids[i]) - low;
    keys[kept] = offset << 32 | i;
    kept += offset < range;
  }
  return kept;
}

int64_t Grouper::GroupByCounting(int64_t count, uint32_t low, uint32_t range) {
  const uint64_t* keys = keys_.data();
  uint32_t *next = AtLeast(counts_, range), *starts = starts_.data(), *order = order_.data();
  int32_t* rows = rows_.data();
  std::fill_n(next, range, 0);
  for (int64_t i = 0; i < count; ++i) ++next[keys[i] >> 32];
  int64_t size = 0;
  for (uint32_t offset = 0, start = 0; offset < range; ++offset) {
    const uint32_t repeats = std::exchange(next[offset], start);
    rows[size] = low + offset, starts[size] = start;
    size += repeats > 0, start += repeats;
  }
  for (int64_t i = 0; i < count; ++i) {
    uint32_t* place = order + next[keys[i] >> 32]++;
    __builtin_prefetch(place);  // Stores that miss the cache would wait for each other.
    *place = keys[i];
  }
  return size;
}

int64_t Grouper::GroupBySorting(int64_t count, uint32_t low, uint32_t range) {
  if (count == 0) return 0;
  const int bits = std::max(BitWidth(range - 1), 1), widest = std::clamp(BitWidth(count), 6, 12);
  const int passes = (bits + widest - 1) / widest, digit_bits = (bits + passes - 1) / passes;
  const uint32_t digits = 1u << digit_bits;
  uint64_t *from = keys_.data(), *to = AtLeast(spare_keys_, count);
  uint32_t* next = AtLeast(counts_, digits);
  for (int shift = 32; shift < 32 + bits; shift += digit_bits, std::swap(from, to)) {
    std::fill_n(next, digits, 0);
    for (int64_t i = 0; i < count; ++i) ++next[from[i] >> shift & (digits - 1)];
    std::exclusive_scan(next, next + digits, next, 0u);
    for (int64_t i = 0; i < count; ++i) to[next[from[i] >> shift & (digits - 1)]++] = from[i];
  }
  uint32_t *starts = starts_.data(), *order = order_.data(), previous = range;
  int32_t* rows = rows_.data();
  int64_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t offset = from[i] >> 32;
    order[i] = from[i], rows[size] = low + offset, starts[size] = i;
    size += offset != std::exchange(previous, offset);
  }
  return size;
}

Groups AlreadyGrouped(const int32_t* ids, int64_t count, int64_t table_rows) {
  const auto outside = [table_rows](int32_t id) { return id < 0 || id >= table_rows; };
  return {std::find_if(ids, ids + count, outside) - ids, ids};
}

std::vector<uint32_t> SplitRows(const int32_t* ids, int64_t count, int64_t table_rows, int parts) {
  std::vector<uint32_t> bounds(parts + 1, table_rows), sample;
  bounds[0] = 0;
  if (parts == 1) return bounds;
  const int64_t stride = count / (64 * parts) | 1;
  for (int64_t i = 0; i < count; i += stride) {
    if (ids[i] >= 0 && ids[i] < table_rows) sample.push_back(ids[i]);
  }
  std::sort(sample.begin(), sample.end());
  for (int part = 1; part < parts && !sample.empty(); ++part) {
    bounds[part] = sample[sample.size() * part / parts];
  }
  return bounds;
}

}  // namespace jaxsparse
