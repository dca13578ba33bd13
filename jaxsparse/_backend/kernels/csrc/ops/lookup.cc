// Implements the pooled lookups and dot products of ops/lookup.h.
#include "ops/lookup.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <tuple>

#include "base/instruction_set.h"
#include "base/loops.h"
#include "base/sum.h"

namespace jaxsparse {
namespace {

// Implements SumRange in the compute dtype T.
template <class T>
void SumRangeAs(const Lookup& lookup, int64_t begin, int64_t end) {
  constexpr int64_t kBagsAtOnce = 256;
  const Bags& bags = lookup.bags;
  const SumPass<T> sum = SumPassOf<T>(lookup.table);
  // Read as unsigned, a negative id lies past the end of the table, and so adds nothing.
  const auto* order = reinterpret_cast<const uint32_t*>(bags.ids);
  const int64_t readable = bags.Start(lookup.first_bag + end);
  uint32_t starts[kBagsAtOnce + 1];
  for (int64_t row = begin; row < end; row += kBagsAtOnce) {
    const int64_t size = std::min(kBagsAtOnce, end - row);
    bags.Starts(lookup.first_bag + row, size + 1, starts);
    sum(lookup.table, {size, starts, order, bags.weights, readable}, {},
        RowOf(lookup.sums, row, Full<T>{}), lookup.sums.row_bytes / sizeof(T));
  }
}

// Implements SumRange for bags of one id that need no arithmetic. A copy keeps the sign of a zero,
// as a plain lookup must.
void CopyRange(const Matrix table, const int32_t* ids, const Matrix sums, int64_t begin,
               int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    PrefetchRow<kSecondLevel>(table, ids[std::min(i + kFirstRowsPrefetched, end - 1)]);
    if (ids[i] < 0 || ids[i] >= table.rows) {
      std::memset(sums.Row(i), 0, table.row_bytes);
    } else {
      std::memcpy(sums.Row(i), table.Row(ids[i]), table.row_bytes);
    }
  }
}

template <class T>
void MarkInvalid(const Lookup& lookup, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    if (!lookup.invalid[row]) continue;
    std::fill_n(RowOf(lookup.sums, row, Full<T>{}), lookup.sums.width, NAN);
  }
}

// Computes `count` dot products on the calling thread, for a table that is stored in Format.
template <class T, class Format>
void DotRange(const Matrix table, const int32_t* ids, const Matrix other, const int32_t* source,
              int64_t count, T* dots) {
  PrefetchFirstRows(table, ids, 0, count);
  for (int64_t i = 0; i < count; ++i) {
    PrefetchRow<kSecondLevel>(table, ids[std::min(i + kFirstRowsPrefetched, count - 1)]);
    dots[i] = 0;
    if (ids[i] < 0 || ids[i] >= table.rows || source[i] < 0 || source[i] >= other.rows) continue;
    const auto* x = RowOf(table, ids[i], Format{});
    const T* y = RowOf(other, source[i], Full<T>{});
    dots[i] = SumOf<T>(table.width, [=](int64_t j) { return Format::Widen(x[j]) * y[j]; });
  }
}

// Implements DotRows in the compute dtype T.
template <class T>
void DotRowsAs(const Matrix& table, const int32_t* ids, const Matrix& other, const int32_t* source,
               const Matrix& dots, const Pool& pool) {
  const auto dot =
      WithFormat<T>(table, [](auto format) { return Vectorized<DotRange<T, decltype(format)>>(); });
  ForEachRange(pool, dots.rows, dots.rows * table.row_bytes, [&](int64_t begin, int64_t end) {
    dot(table, ids + begin, other, source + begin, end - begin, RowOf(dots, begin, Full<T>{}));
  });
}

}  // namespace

void ForEachBagRange(const std::vector<Lookup>& lookups, const Pool& pool,
                     const std::function<void(int64_t, int64_t, int64_t)>& f) {
  const auto traffic = [](const Lookup& x) {
    const int64_t ids =
        int64_t{x.bags.Start(x.first_bag + x.sums.rows)} - x.bags.Start(x.first_bag);
    return (std::max<int64_t>(ids, 0) + x.sums.rows) * std::max(x.table.row_bytes, kCacheLine);
  };
  int64_t bytes = 0;
  for (const Lookup& lookup : lookups) bytes += traffic(lookup);
  const Pool workers = pool.AtMost(bytes / kBytesPerThread);
  const int64_t wanted = ChunkCount(workers, bytes);
  std::vector<std::array<int64_t, 3>> ranges;
  for (int64_t i = 0; i < static_cast<int64_t>(lookups.size()); ++i) {
    const int64_t rows = lookups[i].sums.rows;
    const int64_t count = std::min(rows, traffic(lookups[i]) * wanted / (bytes + 1) + 1);
    for (int64_t j = 0; j < count; ++j)
      ranges.push_back({i, rows * j / count, rows * (j + 1) / count});
  }
  ParallelFor(workers, ranges.size(), [&](int64_t i, int64_t) { std::apply(f, ranges[i]); });
}

void SumRange(const Lookup& lookup, int64_t begin, int64_t end) {
  const auto& [table, bags, first_bag, sums, invalid] = lookup;
  const bool is_double = sums.type == Type::kF64;
  PrefetchFirstRows(table, bags.ids, bags.Start(first_bag + begin), bags.Start(first_bag + end));
  if (!bags.offsets && bags.size == 1 && !bags.weights && table.type == sums.type) {
    CopyRange(table, bags.ids + first_bag, sums, begin, end);
  } else {
    (is_double ? SumRangeAs<double> : SumRangeAs<float>)(lookup, begin, end);
  }
  if (invalid) (is_double ? MarkInvalid<double> : MarkInvalid<float>)(lookup, begin, end);
}

void SumBags(const std::vector<Lookup>& lookups, const Pool& pool) {
  ForEachBagRange(lookups, pool,
                  [&](int64_t i, int64_t begin, int64_t end) { SumRange(lookups[i], begin, end); });
}

void DotRows(const Matrix& table, const int32_t* ids, const Matrix& other, const int32_t* source,
             const Matrix& dots, const Pool& pool) {
  const auto run = dots.type == Type::kF64 ? DotRowsAs<double> : DotRowsAs<float>;
  run(table, ids, other, source, dots, pool);
}

}  // namespace jaxsparse
