// Implements base/partition.h, as one stable pass of a parallel counting sort.
#include "base/partition.h"

#include <algorithm>
#include <utility>

namespace jaxsparse {

std::vector<uint32_t> SplitRows(const int32_t* ids, int64_t count, int64_t table_rows, int parts) {
  std::vector<uint32_t> bounds(parts + 1, table_rows), sample;
  bounds[0] = 0;
  if (parts == 1) return bounds;
  // One thread sorts the sample while the others wait, so it must stay small.
  const int64_t stride = count / std::min(64 * parts, 256 + 12 * parts) | 1;
  for (int64_t i = 0; i < count; i += stride) {
    if (ids[i] >= 0 && ids[i] < table_rows) sample.push_back(ids[i]);
  }
  std::sort(sample.begin(), sample.end());
  for (int part = 1; part < parts && !sample.empty(); ++part) {
    const uint32_t bound = std::max(sample[sample.size() * part / parts], bounds[part - 1] + 1);
    bounds[part] = std::min<int64_t>(bound, table_rows);
  }
  return bounds;
}

Partition::Partition(const int32_t* ids, const int32_t* payloads, int64_t count,
                     const std::vector<uint32_t>& bounds, Buffer& memory)
    : ids_(ids),
      payloads_(payloads),
      count_(count),
      parts_(bounds.size() - 1),
      pitch_(parts_ + 1 + kCacheLine / sizeof(uint32_t)),
      bounds_(bounds),
      cursors_(parts_ * pitch_),
      starts_(parts_ + 1),
      keys_(reinterpret_cast<Key*>(memory.Reserve<char>(count * (sizeof(Key) + sizeof(uint16_t))))),
      part_of_(reinterpret_cast<uint16_t*>(keys_ + count)) {
  while (bounds_.size() & (bounds_.size() - 1)) bounds_.push_back(UINT32_MAX);
}

void Partition::Deal(std::vector<Partition>& partitions, const Pool& pool) {
  std::vector<std::pair<Partition*, int64_t>> blocks;
  for (Partition& partition : partitions) {
    for (int64_t block = 0; block < partition.parts_; ++block)
      blocks.push_back({&partition, block});
  }
  ParallelFor(pool, blocks.size(),
              [&](int64_t i, int64_t) { blocks[i].first->Count(blocks[i].second); });
  for (Partition& partition : partitions) partition.Place();
  ParallelFor(pool, blocks.size(),
              [&](int64_t i, int64_t) { blocks[i].first->Scatter(blocks[i].second); });
}

void Partition::Count(int64_t block) {
  // Each step of a binary search waits for the one before, so several searches advance together.
  constexpr int kTogether = 8;
  const uint32_t *bounds = bounds_.data(), table_rows = bounds[parts_];
  uint32_t* counts = Cursors(block);
  for (int64_t begin = Begin(block), end = Begin(block + 1); begin < end; begin += kTogether) {
    uint32_t rows[kTogether], parts[kTogether] = {};
    for (int i = 0; i < kTogether; ++i) {
      rows[i] = std::min<uint32_t>(ids_[std::min(begin + i, end - 1)], table_rows);
    }
    for (uint32_t step = bounds_.size() / 2; step > 0; step /= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) parts[i] += step & -(bounds[parts[i] + step] <= rows[i]);
    }
    for (int i = 0; i < std::min<int64_t>(kTogether, end - begin); ++i) {
      ++counts[part_of_[begin + i] = parts[i]];
    }
  }
}

void Partition::Place() {
  uint32_t next = 0;
  for (int64_t part = 0; part <= parts_; ++part) {
    starts_[part] = next;
    for (int64_t block = 0; block < parts_; ++block) {
      next += std::exchange(Cursors(block)[part], next);
    }
  }
}

void Partition::Scatter(int64_t block) {
  uint32_t* cursors = Cursors(block);
  const uint32_t* bounds = bounds_.data();
  for (int64_t i = Begin(block), end = Begin(block + 1); i < end; ++i) {
    const uint32_t part = part_of_[i], payload = payloads_ ? payloads_[i] : i;
    Key* place = keys_ + cursors[part]++;
    __builtin_prefetch(place);  // Otherwise stores that miss the cache wait for each other.
    *place = Key{static_cast<uint32_t>(ids_[i]) - bounds[part]} << 32 | payload;
  }
}

}  // namespace jaxsparse
