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

// Holds a rule and its numbers. This struct and the next three mirror kernels/packing.py.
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

// Describes a matrix and its state arrays.
struct PackedTables {
  Matrix param;
  std::array<Matrix, kMaxStates> state;
};

// Describes the gradient of a matrix. If `ids` is null, the gradient is factored, and is the sum of
// the next `size` bytes of PackedShares. Otherwise it lists `size` ids, and a row of values for
// each.
struct PackedMatrixGradient {
  const uint64_t* ids;
  char* values;
  int64_t size;
  Type type;
};

// Points to the steps of `count` matrices, which are packed as parallel arrays.
struct MatrixSteps {
  const char *steps, *tables, *gradients, *shares;
  int64_t count;
};

static_assert((sizeof(PackedJob) == 200 && sizeof(PackedTables) == 160 &&
               sizeof(PackedMatrixGradient) == 32) ||
                  sizeof(void*) != 8,
              "packing.py packs them differently");

// Writes to `rows` the flat row number of each of the `count` columns of `indices`, which index the
// first `axes` axes of `shape`. Returns false if any index lies outside its axis.
bool Flatten(const uint64_t* indices, int64_t axes, int64_t count, const int64_t* shape,
             int32_t* rows) {
  uint64_t outside = 0;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const uint64_t *ids = indices + axis * count, size = shape[axis];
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

// Gives `job` a gradient with a row of `values` for each of `count` rows, which come from Flatten.
void ListRows(Job& job, const int32_t* rows, int64_t count, const Matrix& values) {
  job.grad.ids = rows, job.grad.count = count, job.grad.values = values;
  if (IsStrictlyIncreasing(rows, count)) job.flags |= kSummed;
}

// Returns the whole Job for `packed`. `rows` comes from Flatten.
Job JobOf(const PackedJob& packed, const int32_t* rows) {
  const Tensor &param = *packed.param, &indices = *packed.indices;
  Job job = JobOf(packed.step, MatrixOf(&param, param.Size(indices.shape[0])));
  job.last_axis = param.ndim > indices.shape[0] ? param.shape[param.ndim - 1] : 1;
  const int64_t count = indices.shape[1];
  ListRows(job, rows, count,
           packed.values ? MatrixOf(packed.values, count)
                         : Matrix(nullptr, job.compute_dtype, 0, job.param.width));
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
int64_t StepTensors(const std::vector<PackedJob>& listed, MatrixSteps matrices, const Pool& pool) {
  const auto matrix_gradients = Unpack<PackedMatrixGradient>(matrices.gradients, matrices.count);
  int64_t total = 0;
  for (const PackedJob& packed : listed) total += packed.indices->shape[1];
  for (const PackedMatrixGradient& g : matrix_gradients) total += g.ids ? g.size : 0;
  Buffer factored_memory, listed_memory;
  int32_t* rows = listed_memory.Reserve<int32_t>(total);

  std::vector<Job> jobs, listed_jobs;  // FactorGradients needs the factored jobs to come first.
  std::vector<std::vector<PooledGradient>> gradients;
  jobs.reserve(matrices.count + listed.size());
  for (const PackedMatrixGradient& g : matrix_gradients) {
    const auto step = Take<PackedStep>(matrices.steps);
    const auto [param, state] = Take<PackedTables>(matrices.tables);
    if (g.size == 0) continue;  // Another thread has just dropped a factored gradient.
    Job& job = (g.ids ? listed_jobs : jobs).emplace_back(JobOf(step, param));
    job.state = state;
    if (g.ids) {
      if (!Vectorized<Flatten>()(g.ids, 1, g.size, &job.table_rows, rows)) return kIndexOutside;
      ListRows(job, rows, g.size, {g.values, g.type, g.size, param.width});
      rows += g.size;
    } else {
      gradients.push_back(TakeShares(matrices.shares, g.size, param.width));
    }
  }
  FactorGradients(gradients, jobs, factored_memory, pool);
  jobs.insert(jobs.end(), listed_jobs.begin(), listed_jobs.end());
  for (const PackedJob& packed : listed) {
    const int64_t axes = packed.indices->shape[0], count = packed.indices->shape[1];
    const uint64_t* indices = DataOf<uint64_t>(packed.indices);
    if (!Vectorized<Flatten>()(indices, axes, count, packed.param->shape, rows)) {
      return kIndexOutside;
    }
    jobs.push_back(JobOf(packed, rows));
    rows += count;
  }
  if (Overlap(jobs)) {
    for (const Job& job : jobs) Run({job}, pool);
  } else {
    Run(jobs, pool);
  }
  return 0;
}

}  // namespace

// Runs `count` PackedJobs, and the steps of `matrix_count` matrices, in place. Each matrix has a
// PackedStep in `steps`, PackedTables in `tables` and a PackedMatrixGradient in `gradients`.
// `shares` holds the PackedShares of each factored gradient in turn. If any index lies outside its
// table, nothing is written, and the result is kIndexOutside.
extern "C" [[gnu::visibility("default")]] int64_t jaxsparse_dlpack_step(
    const char* jobs, const char* steps, const char* tables, const char* gradients,
    const char* shares, int64_t count, int64_t matrix_count, HostLoop loop, int64_t threads) {
  return Guarded([&] {
    return StepTensors(Unpack<PackedJob>(jobs, count),
                       {steps, tables, gradients, shares, matrix_count}, PoolOf(loop, threads));
  });
}

}  // namespace jaxsparse
