// Defines the entry points that look rows up in another framework's tables, and that compute the
// gradients of those lookups. See bindings/dlpack.h.
#include <algorithm>
#include <functional>
#include <vector>

#include "base/buffer.h"
#include "base/instruction_set.h"
#include "bindings/dlpack.h"
#include "ops/features.h"
#include "step/rule_pass.h"
#include "step/schedule.h"

namespace jaxsparse {
namespace {

static_assert(sizeof(Feature) == 72 || sizeof(void*) != 8, "packing.py packs it differently");

// Holds the outputs for one table's gradient, which is the sum of `share_count` PackedShares.
struct PackedGradient {
  const Tensor *rows, *sums;  // rows: int64
  int64_t table_rows, share_count;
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
bool FillOffsets(const PackedLookup& lookup, const Tensor* offsets) {
  const int64_t count = offsets->Size(), id_count = lookup.ids->Size();
  int32_t* bounds = DataOf<int32_t>(lookup.offsets);
  bounds[lookup.bag_count] = id_count;
  return offsets->bits == 64 ? Vectorized<NarrowOffsets<int64_t>>()(DataOf<int64_t>(offsets), count,
                                                                    id_count, bounds)
                             : Vectorized<NarrowOffsets<int32_t>>()(DataOf<int32_t>(offsets), count,
                                                                    id_count, bounds);
}

// Implements jaxsparse_dlpack_table_gradients.
void SumGradients(const std::vector<PackedGradient>& tables, const char* shares, int64_t* counts,
                  const Pool& pool) {
  const auto is_identity = std::mem_fn(&Kernel::is_identity);
  const Kernel* identity = &*std::find_if(Kernels().begin(), Kernels().end(), is_identity);
  int64_t room = 0;
  for (const PackedGradient& table : tables) room += table.rows->Size();
  Buffer found_memory, factored_memory;
  int32_t* found = found_memory.Reserve<int32_t>(room);
  std::vector<Job> jobs;
  std::vector<std::vector<PooledGradient>> gradients;
  for (const PackedGradient& table : tables) {
    Job& job = jobs.emplace_back();
    job.kernel = identity, job.table_rows = table.table_rows;
    job.result = MatrixOf(table.sums), job.compute_dtype = job.result.type;
    job.result_rows = found, found += job.result.rows;
    gradients.push_back(TakeShares(shares, table.share_count, job.result.width));
  }
  FactorGradients(gradients, jobs, factored_memory, pool);
  const std::vector<int64_t> used = Run(jobs, pool);
  std::copy(used.begin(), used.end(), counts);
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (used[i] > jobs[i].result.rows) return;
  }
  for (size_t i = 0; i < jobs.size(); ++i) {
    std::copy_n(jobs[i].result_rows, used[i], DataOf<int64_t>(tables[i].rows));
  }
}

}  // namespace

#pragma GCC visibility push(default)

// Writes to `out` the Matrix that views a contiguous tensor by the rows of its first axis.
extern "C" int64_t jaxsparse_dlpack_matrix(const Tensor* tensor, char* out, HostLoop, int64_t) {
  const Matrix matrix = MatrixOf(tensor);
  std::memcpy(out, &matrix, sizeof matrix);
  return 0;
}

// Copies int32 or int64 `ids` to the int32 tensor `out`, with -1 in place of `padding`. Returns
// kIndexOutside if any id is not in [0, table_rows).
extern "C" int64_t jaxsparse_dlpack_narrow(const Tensor* ids, const Tensor* out, int64_t table_rows,
                                           int64_t padding, HostLoop, int64_t) {
  const bool inside =
      RawIdsOf(ids).Narrow(0, ids->Size(), table_rows, padding, DataOf<int32_t>(out));
  return inside ? int64_t{0} : kIndexOutside;
}

// Runs PoolFeatures (ops/features.h) for `count` packed Features. The caller's `ids` and `offsets`
// are checked and copied into those of the PackedLookup at `bytes`, whose rows receive the result.
extern "C" int64_t jaxsparse_dlpack_pool(const char* features, const char* bytes, const Tensor* ids,
                                         const Tensor* offsets, int64_t count, HostLoop loop,
                                         int64_t threads) {
  return Guarded([&]() -> int64_t {
    const PackedLookup lookup = Unpack<PackedLookup>(bytes, 1)[0];
    if (offsets && !FillOffsets(lookup, offsets)) return kBadOffsets;
    const bool inside =
        PoolFeatures(Unpack<Feature>(features, count), RawIdsOf(ids), DataOf<int32_t>(lookup.ids),
                     lookup.AllBags(), lookup.Rows(), PoolOf(loop, threads));
    return inside ? int64_t{0} : kIndexOutside;
  });
}

// Runs DotFeatures (ops/features.h) for `count` packed Features and the PackedLookup at `bytes`.
extern "C" int64_t jaxsparse_dlpack_dots(const char* features, const char* bytes,
                                         const Tensor* dots, int64_t count, HostLoop loop,
                                         int64_t threads) {
  return Guarded([&] {
    const PackedLookup lookup = Unpack<PackedLookup>(bytes, 1)[0];
    DotFeatures(Unpack<Feature>(features, count), lookup.AllBags(), lookup.Rows(),
                DataOf<char>(dots), PoolOf(loop, threads));
    return 0;
  });
}

// Sums the gradients of `count` tables, each described by a PackedGradient and by its PackedShares
// in `shares`. Writes each table's distinct ids to its `rows`, in increasing order, their gradients
// to its `sums`, and their number to `counts`. If any table lacks room, only `counts` is written.
extern "C" int64_t jaxsparse_dlpack_table_gradients(const char* tables, const char* shares,
                                                    int64_t* counts, int64_t count, HostLoop loop,
                                                    int64_t threads) {
  return Guarded([&] {
    SumGradients(Unpack<PackedGradient>(tables, count), shares, counts, PoolOf(loop, threads));
    return 0;
  });
}

#pragma GCC visibility pop

}  // namespace jaxsparse
