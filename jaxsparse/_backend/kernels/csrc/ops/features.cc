// Implements ops/features.h, with a task for each block of each feature's bags.
#include "ops/features.h"

#include <algorithm>
#include <atomic>

#include "base/instruction_set.h"
#include "base/loops.h"
#include "base/sum.h"

namespace jaxsparse {
namespace {

constexpr int64_t kBagsAtOnce = 256;
constexpr int64_t kFirstRowsPrefetched = 32;

// Describes one task: the bags [begin, end) of the whole batch, which all belong to `feature`.
struct BagRange {
  const Feature* feature;
  int64_t begin, end;
  int64_t first_row;  // The row of the output that belongs to bag `begin`.
};

// Calls f(BagRange) in parallel, on ranges that cover all `batch` bags of every feature. Features
// keep their order, so that a thread tends to step the tables that it has just read.
template <class F>
void ForEachBagRange(const std::vector<Feature>& features, const Bags& bags, int64_t batch,
                     const Pool& pool, const F& f) {
  const auto traffic = [&](const Feature& feature) {
    const int64_t first = feature.placement.input * batch;
    const int64_t ids = int64_t{bags.Start(first + batch)} - bags.Start(first);
    return (ids + batch) * std::max(feature.table.row_bytes, kCacheLine);
  };
  int64_t bytes = 0;
  for (const Feature& feature : features) bytes += traffic(feature);
  const Pool workers = pool.AtMost(bytes / kBytesPerThread);
  const int64_t wanted = ChunkCount(workers, bytes);
  std::vector<BagRange> ranges;
  for (const Feature& feature : features) {
    const int64_t first = feature.placement.input * batch;
    const int64_t count = std::min(batch, traffic(feature) * wanted / (bytes + 1) + 1);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = batch * i / count;
      ranges.push_back({&feature, first + row, first + batch * (i + 1) / count, row});
    }
  }
  ParallelFor(workers, ranges.size(), [&](int64_t i, int64_t) { f(ranges[i]); });
}

// Implements RawIds::Narrow for one type of id.
template <class Id>
bool NarrowIds(const Id* ids, int64_t count, int64_t table_rows, int64_t padding, int32_t* out) {
  Id outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    outside |= (ids[i] < 0) | (ids[i] >= table_rows);
    out[i] = ids[i] == padding ? -1 : ids[i];
  }
  return !outside;
}

// Prefetches the rows of the first ids in [begin, end), which no earlier iteration of a loop does.
void PrefetchFirstRows(const Matrix& table, const int32_t* ids, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < std::min(end, begin + kFirstRowsPrefetched); ++i) {
    PrefetchRow<kSecondLevel>(table, ids[i]);
  }
}

// Divides the sums of bags [begin, end) by their sizes. `sums` starts with the row of bag `begin`.
template <class T>
void DivideBySizes(const Bags bags, int64_t begin, int64_t end, const Matrix sums) {
  for (int64_t bag = begin; bag < end; ++bag) {
    T* sum = RowOf(sums, bag - begin, Full<T>{});
    const T size = std::max<int64_t>(bags.SizeWithoutPadding(bag), 1);
    ForEach(sums.width, [=](int64_t j) { sum[j] /= size; });
  }
}

// Pools one range of bags, whose ids are narrowed, in the compute dtype T.
template <class T>
void PoolRange(const BagRange& range, const Bags& bags, const Matrix& pooled) {
  const Feature& feature = *range.feature;
  const SumPass<T> sum = SumPassOf<T>(feature.table);
  Matrix sums = feature.placement.Columns(pooled, feature.table.width);
  sums.data = sums.Row(range.first_row);
  // Read as unsigned, padding lies past the end of the table, and so adds nothing.
  const auto* order = reinterpret_cast<const uint32_t*>(bags.ids);
  // Another thread may be writing the ids beyond this range, so prefetching must stop at its end.
  const int64_t readable = bags.Start(range.end);
  PrefetchFirstRows(feature.table, bags.ids, bags.Start(range.begin), readable);
  uint32_t starts[kBagsAtOnce + 1];
  for (int64_t begin = range.begin; begin < range.end; begin += kBagsAtOnce) {
    const int64_t size = std::min(kBagsAtOnce, range.end - begin);
    bags.Starts(begin, size + 1, starts);
    sum(feature.table, {size, starts, order, bags.weights, readable}, {}, RowOf(sums, 0, Full<T>{}),
        sums.row_bytes / sizeof(T));
    if (feature.placement.mean) Vectorized<DivideBySizes<T>>()(bags, begin, begin + size, sums);
    sums.data = sums.Row(size);
  }
}

// Computes the dot products of one range of bags, for a table that is stored in Format.
template <class T, class Format>
void DotRange(const BagRange range, const Bags bags, const Matrix other, T* dots) {
  const Matrix table = range.feature->table;
  const int64_t last = int64_t{bags.Start(range.end)} - 1;
  int64_t i = bags.Start(range.begin);
  PrefetchFirstRows(table, bags.ids, i, last + 1);
  for (int64_t bag = range.begin; bag < range.end; ++bag) {
    const T* y = RowOf(other, range.first_row + bag - range.begin, Full<T>{});
    for (const int64_t end = bags.Start(bag + 1); i < end; ++i) {
      PrefetchRow<kSecondLevel>(table, bags.ids[std::min(i + kFirstRowsPrefetched, last)]);
      dots[i] = 0;
      if (bags.ids[i] < 0 || bags.ids[i] >= table.rows) continue;
      const auto* x = RowOf(table, bags.ids[i], Format{});
      dots[i] = SumOf<T>(table.width, [=](int64_t j) { return Format::Widen(x[j]) * y[j]; });
    }
  }
}

// Chooses the variant of DotRange for a feature's table, in the compute dtype T, and runs it.
template <class T>
void DotRangeAs(const BagRange& range, const Bags& bags, const Matrix& other, char* dots) {
  const Feature& feature = *range.feature;
  const auto dot = WithFormat<T>(
      feature.table, [](auto format) { return Vectorized<DotRange<T, decltype(format)>>(); });
  dot(range, bags, feature.placement.Columns(other, feature.table.width),
      reinterpret_cast<T*>(dots));
}

}  // namespace

bool RawIds::Narrow(int64_t begin, int64_t end, int64_t table_rows, int64_t padding,
                    int32_t* out) const {
  const auto narrow = [&](auto id) {
    using Id = decltype(id);
    const Id* ids = reinterpret_cast<const Id*>(data) + begin;
    return Vectorized<NarrowIds<Id>>()(ids, end - begin, table_rows, padding, out + begin);
  };
  return is_int64 ? narrow(int64_t{}) : narrow(int32_t{});
}

bool PoolFeatures(const std::vector<Feature>& features, RawIds raw, int32_t* narrowed,
                  const Bags& bags, const Matrix& pooled, const Pool& pool) {
  const auto pool_range = pooled.type == Type::kF64 ? PoolRange<double> : PoolRange<float>;
  std::atomic<bool> inside{true};
  ForEachBagRange(features, bags, pooled.rows, pool, [&](const BagRange& range) {
    const Feature& feature = *range.feature;
    const int64_t begin = bags.Start(range.begin), end = bags.Start(range.end);
    if (raw.Narrow(begin, end, feature.table.rows, feature.padding, narrowed)) {
      pool_range(range, bags, pooled);
    } else {
      inside = false;
    }
  });
  return inside;
}

void DotFeatures(const std::vector<Feature>& features, const Bags& bags, const Matrix& other,
                 char* dots, const Pool& pool) {
  const auto dot_range = other.type == Type::kF64 ? DotRangeAs<double> : DotRangeAs<float>;
  ForEachBagRange(features, bags, other.rows, pool,
                  [&](const BagRange& range) { dot_range(range, bags, other, dots); });
}

}  // namespace jaxsparse
