// Defines the entry point that steps another framework's tables in place. See bindings/dlpack.h.
#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "base/buffer.h"
#include "base/instruction_set.h"
#include "base/job.h"
#include "bindings/dlpack.h"
#include "step/rule_pass.h"
#include "step/schedule.h"

namespace jaxsparse {
namespace {

// Holds a rule and its numbers. This struct and the next two mirror kernels/packing.py.
struct PackedStep {
  int32_t kernel, flags;
  std::array<uint32_t, 2> seed;
  const Tensor* history;
  std::array<double, Scalars::kCount> scalars;
};

// Holds the step of a table whose gradient lists indices and values.
struct PackedJob {
  PackedStep step;
  const Tensor *indices, *values, *param;  // indices: int64, [k, nnz]
  std::array<const Tensor*, kMaxStates> state;
};

// Holds the step of a matrix whose gradient is the sum of `share_count` PackedShares.
struct PackedFusedJob {
  PackedStep step;
  Matrix param;
  std::array<Matrix, kMaxStates> state;
  int64_t share_count;
};

static_assert((sizeof(PackedJob) == 200 && sizeof(PackedFusedJob) == 320) || sizeof(void*) != 8,
              "packing.py packs them differently");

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

// Returns a Job, still without gradient and state, that adds the update of `step` to `param`.
Job JobOf(const PackedStep& step, const Matrix& param) {
  Job job;
  job.kernel = &Kernels()[step.kernel], job.output = Output::kAdd;
  job.flags = step.flags, job.seed = step.seed;
  job.compute_dtype = param.type == Type::kF64 ? Type::kF64 : Type::kF32;
  job.scalars = Scalars(step.scalars.data(), step.scalars.size(), MatrixOf(step.history));
  job.param = param, job.table_rows = param.rows, job.last_axis = param.width;
  return job;
}

// Returns the whole Job for `packed`. `rows` comes from Flatten.
Job JobOf(const PackedJob& packed, const int32_t* rows) {
  const Tensor &param = *packed.param, &indices = *packed.indices;
  Job job = JobOf(packed.step, MatrixOf(&param, param.Size(indices.shape[0])));
  job.last_axis = param.ndim > indices.shape[0] ? param.shape[param.ndim - 1] : 1;
  job.grad.ids = rows, job.grad.count = indices.shape[1];
  job.grad.values = packed.values ? MatrixOf(packed.values, job.grad.count)
                                  : Matrix(nullptr, job.compute_dtype, 0, job.param.width);
  if (IsStrictlyIncreasing(rows, job.grad.count)) job.flags |= kSummed;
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
int64_t StepTensors(const std::vector<PackedJob>& listed, const std::vector<PackedFusedJob>& fused,
                    const char* shares, const Pool& pool) {
  std::vector<Job> jobs;
  std::vector<std::vector<PooledGradient>> gradients;
  for (const PackedFusedJob& packed : fused) {
    jobs.push_back(JobOf(packed.step, packed.param));
    jobs.back().state = packed.state;
    gradients.push_back(TakeShares(shares, packed.share_count, packed.param.width));
  }
  Buffer fused_memory, listed_memory;
  FactorGradients(gradients, jobs, fused_memory, pool);

  int64_t total = 0;
  for (const PackedJob& packed : listed) total += packed.indices->shape[1];
  int32_t* rows = listed_memory.Reserve<int32_t>(total);
  for (const PackedJob& packed : listed) {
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

}  // namespace

// Runs `count` PackedJobs and `fused_count` PackedFusedJobs, in place. `shares` holds the
// PackedShares of each fused job in turn. If any index lies outside its table, nothing is written,
// and the result is kIndexOutside.
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_step(
    const char* jobs, const char* fused_jobs, const char* shares, int64_t count,
    int64_t fused_count, HostLoop loop, int64_t threads) {
  return Guarded([&] {
    return StepTensors(Unpack<PackedJob>(jobs, count),
                       Unpack<PackedFusedJob>(fused_jobs, fused_count), shares,
                       PoolOf(loop, threads));
  });
}

}  // namespace jaxsparse
