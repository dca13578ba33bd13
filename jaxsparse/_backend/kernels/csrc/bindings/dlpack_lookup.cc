// Defines the entry points that look rows up in another framework's tables, and that compute the
// gradients of those lookups. See bindings/dlpack.h.
#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "base/buffer.h"
#include "base/instruction_set.h"
#include "base/prefetch.h"
#include "bindings/dlpack.h"
#include "ops/features.h"
#include "step/rule_pass.h"
#include "step/schedule.h"

namespace jaxsparse {
namespace {

static_assert(sizeof(Feature) == 72 || sizeof(void*) != 8, "packing.py packs it differently");

// Holds the outputs for one table's gradient, which is the sum of `share_bytes` of PackedShares.
struct PackedGradient {
  int64_t* rows;
  char* sums;
  int64_t room, table_rows, width, share_bytes;
};

// Describes the caller's int32 or int64 ids or offsets, which have not been checked.
struct PackedIntegers {
  const char* data;
  int64_t count, item_bytes;

  RawIds AsIds() const { return {data, item_bytes == 8}; }
};

// Holds the arguments of an entry point that reads the caller's batch, and checks and copies it
// into `lookup`. `offsets.data` is null if all bags have one size.
struct PackedBatch {
  PackedLookup lookup;
  PackedIntegers ids, offsets;
};

RawIds RawIdsOf(const Tensor* ids) { return {DataOf<char>(ids), ids->bits == 64}; }

// Copies `count` offsets to `bounds` as int32. Returns whether they start at 0, never decrease, and
// do not pass `id_count`.
template <class Offset>
bool NarrowOffsets(const Offset* offsets, int64_t count, int64_t id_count, int32_t* bounds) {
  Offset falls = 0;
  bounds[0] = 0;
  for (int64_t i = 1; i < count; ++i) falls |= offsets[i] < offsets[i - 1], bounds[i] = offsets[i];
  return !falls && offsets[0] == 0 && offsets[count - 1] <= id_count;
}

// Fills the offsets of `lookup` from the caller's, which may leave out the end of the last bag.
bool FillOffsets(const PackedLookup& lookup, const PackedIntegers& offsets) {
  lookup.offsets[lookup.bag_count] = lookup.id_count;
  const auto narrow = [&](auto offset) {
    using Offset = decltype(offset);
    return Vectorized<NarrowOffsets<Offset>>()(reinterpret_cast<const Offset*>(offsets.data),
                                               offsets.count, lookup.id_count, lookup.offsets);
  };
  return offsets.item_bytes == 8 ? narrow(int64_t{}) : narrow(int32_t{});
}

// Copies the row of each id of `lookup` to its `rows`, bit for bit. An id of -1 reads the row of
// the feature's padding.
void Gather(const Feature& feature, const PackedLookup& lookup, const Pool& pool) {
  const Matrix &table = feature.table, &out = lookup.rows;
  const int64_t bytes = lookup.id_count * std::max(table.row_bytes, kCacheLine);
  const int64_t ahead = RowsAhead(table);
  const auto row = [&](int64_t i) { return lookup.ids[i] < 0 ? feature.padding : lookup.ids[i]; };
  ForEachRange(pool, lookup.id_count, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      PrefetchRow<kSecondLevel>(table, row(std::min(i + ahead, end - 1)));
      std::memcpy(out.Row(i), table.Row(row(i)), table.row_bytes);
    }
  });
}

// Implements jaxsparse_dlpack_table_gradients.
void SumGradients(const std::vector<PackedGradient>& tables, const char* shares, Type compute_dtype,
                  int64_t* counts, const Pool& pool) {
  const auto is_identity = std::mem_fn(&Kernel::is_identity);
  const Kernel* identity = &*std::find_if(Kernels().begin(), Kernels().end(), is_identity);
  int64_t room = 0;
  for (const PackedGradient& table : tables) room += table.room;
  Buffer found_memory, factored_memory;
  int32_t* found = found_memory.Reserve<int32_t>(room);
  std::vector<Job> jobs;
  std::vector<std::vector<PooledGradient>> gradients;
  jobs.reserve(tables.size()), gradients.reserve(tables.size());
  for (const PackedGradient& table : tables) {
    Job& job = jobs.emplace_back();
    job.kernel = identity, job.table_rows = table.table_rows, job.compute_dtype = compute_dtype;
    job.result = {table.sums, compute_dtype, table.room, table.width};
    job.result_rows = found, found += table.room;
    gradients.push_back(TakeShares(shares, table.share_bytes, table.width));
  }
  FactorGradients(gradients, jobs, factored_memory, pool);
  const std::vector<int64_t> used = Run(jobs, pool);
  std::copy(used.begin(), used.end(), counts);
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (used[i] > jobs[i].result.rows) return;
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    std::copy_n(jobs[i].result_rows, used[i], tables[i].rows);
  }
}

}  // namespace

#pragma GCC visibility push(default)

// Copies int32 or int64 `ids` to the int32 tensor `out`, with -1 in place of `padding`. Returns
// kIndexOutside if any id is not in [0, table_rows).
extern "C" int64_t jaxsparse_dlpack_narrow(const Tensor* ids, const Tensor* out, int64_t table_rows,
                                           int64_t padding, HostLoop, int64_t) {
  const bool inside =
      RawIdsOf(ids).Narrow(0, ids->Size(), table_rows, padding, DataOf<int32_t>(out));
  return inside ? int64_t{0} : kIndexOutside;
}

// Runs PoolFeatures (ops/features.h) for `count` packed Features and the PackedBatch at `bytes`,
// whose lookup's rows receive the result.
extern "C" int64_t jaxsparse_dlpack_pool(const char* features, const char* bytes, int64_t count,
                                         HostLoop loop, int64_t threads) {
  return Guarded([&]() -> int64_t {
    const auto [lookup, ids, offsets] = Take<PackedBatch>(bytes);
    if (offsets.data && !FillOffsets(lookup, offsets)) return kBadOffsets;
    const bool inside = PoolFeatures(Unpack<Feature>(features, count), ids.AsIds(), lookup.ids,
                                     lookup.AllBags(), lookup.rows, PoolOf(loop, threads));
    return inside ? int64_t{0} : kIndexOutside;
  });
}

// Copies the rows of one packed Feature, for the ids of the PackedBatch at `bytes`, to its lookup's
// rows, which have the table's dtype.
extern "C" int64_t jaxsparse_dlpack_gather(const char* packed_feature, const char* bytes,
                                           HostLoop loop, int64_t threads) {
  return Guarded([&]() -> int64_t {
    const auto feature = Take<Feature>(packed_feature);
    const auto [lookup, ids, offsets] = Take<PackedBatch>(bytes);
    if (!ids.AsIds().Narrow(0, ids.count, feature.table.rows, feature.padding, lookup.ids)) {
      return kIndexOutside;
    }
    Gather(feature, lookup, PoolOf(loop, threads));
    return 0;
  });
}

// Runs DotFeatures (ops/features.h) for `count` packed Features and the PackedBatch at `bytes`. If
// that has the caller's ids, there is one feature. Otherwise the lookup's ids are already checked.
extern "C" int64_t jaxsparse_dlpack_dots(const char* packed_features, const char* bytes, char* dots,
                                         int64_t count, HostLoop loop, int64_t threads) {
  return Guarded([&]() -> int64_t {
    const auto features = Unpack<Feature>(packed_features, count);
    const auto [lookup, ids, offsets] = Take<PackedBatch>(bytes);
    const Feature& first = features[0];
    if (ids.data &&
        !ids.AsIds().Narrow(0, ids.count, first.table.rows, first.padding, lookup.ids)) {
      return kIndexOutside;
    }
    DotFeatures(features, lookup.AllBags(), lookup.rows, dots, PoolOf(loop, threads));
    return 0;
  });
}

// Sums the gradients of `count` tables, each described by a PackedGradient and by its PackedShares
// in `shares`. Writes each table's distinct ids to its `rows`, in increasing order, their gradients
// to its `sums`, and their number to `counts`. If any table lacks room, only `counts` is written.
extern "C" int64_t jaxsparse_dlpack_table_gradients(const char* tables, const char* shares,
                                                    int64_t* counts, int64_t count,
                                                    int64_t compute_dtype, HostLoop loop,
                                                    int64_t threads) {
  return Guarded([&] {
    SumGradients(Unpack<PackedGradient>(tables, count), shares, static_cast<Type>(compute_dtype),
                 counts, PoolOf(loop, threads));
    return 0;
  });
}

#pragma GCC visibility pop

}  // namespace jaxsparse
