// Implements ops/features.h, with a task for each block of each feature's bags.
#include "ops/features.h"

#include <algorithm>
#include <atomic>

#include "base/instruction_set.h"
#include "base/loops.h"

namespace jaxsparse {
namespace {

// Describes each feature as a lookup, whose `sums` are the feature's columns of `all`.
std::vector<Lookup> LookupsOf(const std::vector<Feature>& features, const Bags& bags,
                              const Matrix& all) {
  std::vector<Lookup> lookups;
  lookups.reserve(features.size());
  for (const auto& [table, placement, padding] : features) {
    lookups.push_back(
        {table, bags, placement.input * all.rows, placement.Columns(all, table.width)});
  }
  return lookups;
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

// Divides the rows [begin, end) of a lookup's sums by the sizes of their bags.
template <class T>
void DivideBySizes(const Lookup lookup, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    T* sum = RowOf(lookup.sums, row, Full<T>{});
    const T size = std::max<int64_t>(lookup.bags.SizeWithoutPadding(lookup.first_bag + row), 1);
    ForEach(lookup.sums.width, [=](int64_t j) { sum[j] /= size; });
  }
}

// Multiplies each of the rows [begin, end) of `lookup.sums` with the rows of its bag, in a table
// that is stored in Format.
template <class T, class Format>
void DotRange(const Lookup lookup, int64_t begin, int64_t end, T* dots) {
  const Matrix table = lookup.table;
  const Bags bags = lookup.bags;
  const int64_t last = int64_t{bags.Start(lookup.first_bag + end)} - 1;
  int64_t i = bags.Start(lookup.first_bag + begin);
  PrefetchFirstRows(table, bags.ids, i, last + 1);
  for (int64_t row = begin; row < end; ++row) {
    const T* y = RowOf(lookup.sums, row, Full<T>{});
    for (const int64_t stop = bags.Start(lookup.first_bag + row + 1); i < stop; ++i) {
      PrefetchRow<kSecondLevel>(table, bags.ids[std::min(i + kFirstRowsPrefetched, last)]);
      dots[i] = 0;
      if (bags.ids[i] < 0 || bags.ids[i] >= table.rows) continue;
      const auto* x = RowOf(table, bags.ids[i], Format{});
      dots[i] = SumOf<T>(table.width, [=](int64_t j) { return Format::Widen(x[j]) * y[j]; });
    }
  }
}

// Chooses the variant of DotRange for a lookup's table, in the compute dtype T, and runs it.
template <class T>
void DotRangeAs(const Lookup& lookup, int64_t begin, int64_t end, char* dots) {
  const auto dot = WithFormat<T>(
      lookup.table, [](auto format) { return Vectorized<DotRange<T, decltype(format)>>(); });
  dot(lookup, begin, end, reinterpret_cast<T*>(dots));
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
  const auto divide = pooled.type == Type::kF64 ? Vectorized<DivideBySizes<double>>()
                                                : Vectorized<DivideBySizes<float>>();
  const std::vector<Lookup> lookups = LookupsOf(features, bags, pooled);
  std::atomic<bool> inside{true};
  ForEachBagRange(lookups, pool, [&](int64_t i, int64_t begin, int64_t end) {
    const Feature& feature = features[i];
    const int64_t first = lookups[i].first_bag;
    if (!raw.Narrow(bags.Start(first + begin), bags.Start(first + end), feature.table.rows,
                    feature.padding, narrowed)) {
      inside = false;
      return;
    }
    SumRange(lookups[i], begin, end);
    if (feature.placement.mean) divide(lookups[i], begin, end);
  });
  return inside;
}

void DotFeatures(const std::vector<Feature>& features, const Bags& bags, const Matrix& other,
                 char* dots, const Pool& pool) {
  const auto dot_range = other.type == Type::kF64 ? DotRangeAs<double> : DotRangeAs<float>;
  const std::vector<Lookup> lookups = LookupsOf(features, bags, other);
  ForEachBagRange(lookups, pool, [&](int64_t i, int64_t begin, int64_t end) {
    dot_range(lookups[i], begin, end, dots);
  });
}

}  // namespace jaxsparse
