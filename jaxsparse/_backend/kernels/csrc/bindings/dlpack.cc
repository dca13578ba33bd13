// Defines the entry points for another framework's tensors, which the kernels use in place and on
// that framework's threads. kernels/dlpack.py calls them, and states what each tensor must be like.
//
// Every entry point ends with the arguments `loop` and `threads` (see PoolOf). It returns a
// Failure, which is negative, or else a count or zero. An optional tensor is null when absent.
#include <algorithm>
#include <cstring>
#include <functional>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "base/buffer.h"
#include "base/instruction_set.h"
#include "base/job.h"
#include "ops/lookup.h"
#include "step/rule_pass.h"
#include "step/schedule.h"

namespace jaxsparse {

// Mirrors the memory layout of the DLPack protocol's DLTensor.
struct Tensor {
  enum Kind : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4 };

  char* base;
  int32_t device_type, device_id;
  int32_t ndim;
  Kind kind;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  // Returns the product of the first `axes` dimensions.
  int64_t Size(int32_t axes) const {
    int64_t size = 1;
    for (int32_t axis = 0; axis < axes; ++axis) size *= shape[axis];
    return size;
  }
  int64_t Size() const { return Size(ndim); }

  Type ElementType() const {
    if (kind != kFloat) return kind == kBFloat ? Type::kBF16 : Type::kI32;
    return bits == 64 ? Type::kF64 : bits == 32 ? Type::kF32 : Type::kF16;
  }
};

namespace {

template <class T>
T* DataOf(const Tensor* tensor) {
  return tensor ? reinterpret_cast<T*>(tensor->base + tensor->byte_offset) : nullptr;
}

// Views a contiguous tensor as a matrix of `rows` rows. A null tensor gives an absent matrix.
Matrix MatrixOf(const Tensor* tensor, int64_t rows) {
  if (!tensor) return {};
  return {DataOf<char>(tensor), tensor->ElementType(), rows, tensor->Size() / rows};
}

Matrix MatrixOf(const Tensor* tensor) { return MatrixOf(tensor, tensor ? tensor->shape[0] : 0); }

// The signature of torch_parallel_for, from torch's stable C interface.
using HostLoop = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                             void (*body)(int64_t begin, int64_t end, void* context),
                             void* context);

// Returns a pool of `threads` threads that runs on the framework's parallel `loop`. If `loop` is
// null, the pool starts new threads for each parallel loop.
Pool PoolOf(HostLoop loop, int64_t threads) {
  const auto on_new_threads = [](int64_t count, const Worker& worker) {
    for (int64_t number = 1; number < count; ++number) std::thread(worker, number).detach();
  };
  const auto on_host_threads = [loop](int64_t count, const Worker& worker) {
    const auto body = [](int64_t begin, int64_t end, void* context) {
      while (begin < end) (*static_cast<const Worker*>(context))(begin++);
    };
    loop(0, count, 1, body, const_cast<Worker*>(&worker));
  };
  return loop ? Pool{threads, on_host_threads} : Pool{threads, on_new_threads};
}

// The error codes of the entry points, which kernels/dlpack.py turns into exceptions.
enum Failure : int64_t { kIndexOutside = -1, kNoMemory = -2 };

// Returns f(), or kNoMemory if an allocation fails. An exception must not unwind into Python.
template <class F>
int64_t Guarded(const F& f) {
  try {
    return f();
  } catch (const std::bad_alloc&) {
    return kNoMemory;
  }
}

// Holds one table's step, as kernels/dlpack.py packs it.
struct PackedJob {
  int32_t kernel, flags;
  std::array<uint32_t, 2> seed;
  const Tensor *indices, *values, *param, *history;  // indices: int64, [k, nnz]
  std::array<const Tensor*, kMaxStates> state;
  std::array<double, Scalars::kCount> scalars;
};

static_assert(sizeof(PackedJob) == 200 || sizeof(void*) != 8, "dlpack.py packs it differently");

// Writes to `rows` the flat row number of each column of `indices`, which index the leading axes of
// `param`. Returns false if any index lies outside its axis.
bool Flatten(const Tensor& indices, const Tensor& param, int32_t* rows) {
  const int64_t count = indices.shape[1];
  uint64_t outside = 0;
  for (int64_t axis = 0; axis < indices.shape[0]; ++axis) {
    const uint64_t *ids = DataOf<uint64_t>(&indices) + axis * count, size = param.shape[axis];
    for (int64_t i = 0; i < count; ++i) {
      outside |= ids[i] >= size;
      rows[i] = axis == 0 ? ids[i] : rows[i] * size + ids[i];
    }
  }
  return !outside;
}

// Returns whether `rows` are sorted and distinct. A tensor's own claim to be coalesced is not
// trusted, because two threads could then write a repeated row at once. The check is cheap for
// unsorted ids, since it stops at the first pair that is out of order.
bool IsStrictlyIncreasing(const int32_t* rows, int64_t count) {
  return std::adjacent_find(rows, rows + count, std::greater_equal<>()) == rows + count;
}

// Returns the Job that adds the update of `packed` to its parameter. `rows` comes from Flatten.
Job JobOf(const PackedJob& packed, const int32_t* rows) {
  const Tensor &param = *packed.param, &indices = *packed.indices;
  Job job;
  job.kernel = &Kernels()[packed.kernel], job.output = Output::kAdd, job.seed = packed.seed;
  job.compute_dtype = param.ElementType() == Type::kF64 ? Type::kF64 : Type::kF32;
  job.scalars = Scalars(packed.scalars.data(), packed.scalars.size(), MatrixOf(packed.history));
  job.table_rows = param.Size(indices.shape[0]);
  job.last_axis = param.ndim > indices.shape[0] ? param.shape[param.ndim - 1] : 1;
  job.param = MatrixOf(&param, job.table_rows);
  job.grad.ids = rows, job.grad.count = indices.shape[1];
  job.grad.values = packed.values ? MatrixOf(packed.values, job.grad.count)
                                  : Matrix(nullptr, job.compute_dtype, 0, job.param.width);
  job.flags = packed.flags | (IsStrictlyIncreasing(rows, job.grad.count) ? kSummed : 0);
  for (int i = 0; i < kMaxStates; ++i) job.state[i] = MatrixOf(packed.state[i], job.table_rows);
  return job;
}

// Returns whether any two jobs' parameters share memory, as two views of one tensor may.
bool Overlap(const std::vector<Job>& jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Job& job : jobs) {
    const auto begin = reinterpret_cast<uintptr_t>(job.param.data);
    spans.emplace_back(begin, begin + job.table_rows * job.param.row_bytes);
  }
  std::sort(spans.begin(), spans.end());
  const auto overlaps = [](const auto& a, const auto& b) { return a.second > b.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlaps) != spans.end();
}

// Checks the indices of all jobs and then runs them, one at a time if their parameters overlap.
int64_t StepTensors(const std::vector<PackedJob>& all, const Pool& pool) {
  int64_t total = 0;
  for (const PackedJob& packed : all) total += packed.indices->shape[1];
  Buffer memory;
  int32_t* rows = memory.Reserve<int32_t>(total);
  std::vector<Job> jobs;
  for (const PackedJob& packed : all) {
    if (!Vectorized<Flatten>()(*packed.indices, *packed.param, rows)) return kIndexOutside;
    jobs.push_back(JobOf(packed, rows));
    rows += jobs.back().grad.count;
  }
  if (Overlap(jobs)) {
    for (const Job& job : jobs) Run({job}, pool);
  } else {
    Run(jobs, pool);
  }
  return 0;
}

// Copies `ids` to `out` as int32, with -1 for `padding`. Returns false if any lies outside the
// table.
template <class Id>
bool Narrow(const Id* ids, int64_t count, int64_t table_rows, int64_t padding, int32_t* out) {
  Id outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    outside |= (ids[i] < 0) | (ids[i] >= table_rows);
    out[i] = ids[i] == padding ? -1 : ids[i];
  }
  return !outside;
}

Bags BagsOf(int64_t count, const Tensor* ids, const Tensor* offsets, const Tensor* weights) {
  return {count, ids->Size(), DataOf<int32_t>(ids), DataOf<int32_t>(offsets),
          DataOf<char>(weights)};
}

}  // namespace

// Runs the `count` PackedJobs at `bytes`, in place. If any index lies outside its table, it writes
// nothing and returns kIndexOutside.
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_step(const char* bytes,
                                                                        int64_t count,
                                                                        HostLoop loop,
                                                                        int64_t threads) {
  return Guarded([&] {
    std::vector<PackedJob> packed(count);
    std::memcpy(packed.data(), bytes, count * sizeof(PackedJob));
    return StepTensors(packed, PoolOf(loop, threads));
  });
}

// Copies int32 or int64 `ids` to the int32 tensor `out`, with -1 in place of `padding`. Returns
// kIndexOutside if any id is not in [0, table_rows).
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_narrow(
    const Tensor* ids, const Tensor* out, int64_t table_rows, int64_t padding, HostLoop, int64_t) {
  const auto narrow = [&](auto* from) {
    using Id = std::remove_pointer_t<decltype(from)>;
    return Vectorized<Narrow<Id>>()(from, ids->Size(), table_rows, padding, DataOf<int32_t>(out));
  };
  const bool inside = ids->bits == 64 ? narrow(DataOf<int64_t>(ids)) : narrow(DataOf<int32_t>(ids));
  return inside ? int64_t{0} : kIndexOutside;
}

// Runs SumBags (ops/lookup.h). `offsets` and `weights` are optional.
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_sum_bags(
    const Tensor* table, const Tensor* ids, const Tensor* offsets, const Tensor* weights,
    const Tensor* sums, HostLoop loop, int64_t threads) {
  return Guarded([&] {
    const Bags bags = BagsOf(sums->shape[0], ids, offsets, weights);
    SumBags(MatrixOf(table), bags, MatrixOf(sums), PoolOf(loop, threads));
    return 0;
  });
}

// Runs DotRows (ops/lookup.h).
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_dot_rows(
    const Tensor* table, const Tensor* ids, const Tensor* other, const Tensor* source,
    const Tensor* dots, HostLoop loop, int64_t threads) {
  return Guarded([&] {
    DotRows(MatrixOf(table), DataOf<int32_t>(ids), MatrixOf(other), DataOf<int32_t>(source),
            MatrixOf(dots), PoolOf(loop, threads));
    return 0;
  });
}

// Computes a pooled lookup's gradient for its table, from `grad`, which has a row for each bag.
// Writes the distinct ids to `rows`, in increasing order, and their gradients to `sums`. Returns
// the number of distinct ids. If `rows` is shorter than that, nothing is written.
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_table_gradient(
    const Tensor* grad, const Tensor* ids, const Tensor* offsets, const Tensor* weights,
    const Tensor* rows, const Tensor* sums, int64_t table_rows, HostLoop loop, int64_t threads) {
  return Guarded([&] {
    const Bags bags = BagsOf(grad->shape[0], ids, offsets, weights);
    const int64_t used = bags.Start(bags.count), room = rows->Size();
    Buffer memory;
    int32_t *source = memory.Reserve<int32_t>(used + room), *found = source + used;
    for (int64_t bag = 0, begin = 0; bag < bags.count; ++bag) {
      const int64_t end = std::clamp<int64_t>(bags.Start(bag + 1), begin, used);
      std::fill(source + std::exchange(begin, end), source + end, bag);
    }
    Job job;
    job.kernel =
        &*std::find_if(Kernels().begin(), Kernels().end(), std::mem_fn(&Kernel::is_identity));
    job.grad = {used, bags.ids, source, MatrixOf(grad), MatrixOf(weights, bags.id_count)};
    if (grad->ndim == 2 && grad->strides && bags.count > 1) {
      job.grad.values.row_bytes = grad->strides[0] * SizeOf(job.grad.values.type);
    }
    job.table_rows = table_rows, job.result = MatrixOf(sums), job.result_rows = found;
    job.compute_dtype = job.result.type;
    const int64_t count = Run({job}, PoolOf(loop, threads))[0];
    if (count <= room) std::copy_n(found, count, DataOf<int64_t>(rows));
    return count;
  });
}

}  // namespace jaxsparse
