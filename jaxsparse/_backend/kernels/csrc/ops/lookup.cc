// Implements the pooled lookups and dot products of ops/lookup.h.
#include "ops/lookup.h"

#include <algorithm>

#include "base/instruction_set.h"
#include "base/loops.h"
#include "base/sum.h"

namespace jaxsparse {
namespace {

// Implements SumBags in the compute dtype T.
template <class T>
void SumBagsAs(const Matrix& table, const Bags& bags, const Matrix& sums, const Pool& pool) {
  constexpr int64_t kBlock = 256;
  const SumPass<T> sum = SumPassOf<T>(table);
  // Read as unsigned, a negative id lies past the end of the table, and so adds nothing.
  const auto* order = reinterpret_cast<const uint32_t*>(bags.ids);
  const int64_t bytes = bags.id_count * std::max(table.row_bytes, kCacheLine);
  ForEachRange(pool, bags.count, bytes, [&](int64_t begin, int64_t end) {
    for (uint32_t starts[kBlock + 1]; begin < end; begin += kBlock) {
      const int64_t size = std::min(kBlock, end - begin);
      bags.Starts(begin, size + 1, starts);
      sum(table, {size, starts, order, bags.weights, bags.id_count}, {},
          RowOf(sums, begin, Full<T>{}), sums.width);
    }
  });
}

// Computes `count` dot products on the calling thread, for a table that is stored in Format.
template <class T, class Format>
void DotRange(const Matrix table, const int32_t* ids, const Matrix other, const int32_t* source,
              int64_t count, T* dots) {
  const int64_t ahead = RowsAhead(table);
  for (int64_t i = 0; i < count; ++i) {
    PrefetchRow(table, ids[std::min(i + ahead, count - 1)]);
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

void SumBags(const Matrix& table, const Bags& bags, const Matrix& sums, const Pool& pool) {
  (sums.type == Type::kF64 ? SumBagsAs<double> : SumBagsAs<float>)(table, bags, sums, pool);
}

void DotRows(const Matrix& table, const int32_t* ids, const Matrix& other, const int32_t* source,
             const Matrix& dots, const Pool& pool) {
  const auto run = dots.type == Type::kF64 ? DotRowsAs<double> : DotRowsAs<float>;
  run(table, ids, other, source, dots, pool);
}

}  // namespace jaxsparse
