// The entry point for another framework's tensors, which are stepped in their own memory and on
// its own threads, which would otherwise spin against ours.
#include <algorithm>
#include <cstring>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "instruction_set.h"
#include "job.h"
#include "run.h"

namespace jaxsparse {
namespace {

// The layout of the DLPack protocol's DLTensor. borrowed.py's callers pass row-major ones only.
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

  char* Data() const { return base + byte_offset; }

  int64_t Size(int32_t axes) const {
    int64_t size = 1;
    for (int32_t axis = 0; axis < axes; ++axis) size *= shape[axis];
    return size;
  }

  Type ElementType() const {
    if (kind != kFloat) return kind == kBFloat ? Type::kBF16 : Type::kI32;
    return bits == 64 ? Type::kF64 : bits == 32 ? Type::kF32 : Type::kF16;
  }
};

// One table's step, as borrowed.py packs it.
struct Loan {
  int32_t rule, flags;
  std::array<uint32_t, 2> seed;
  const Tensor *indices, *values, *param, *history;  // indices: int64, [k, nnz]
  std::array<const Tensor*, kMaxStates> state;
  std::array<double, 3 + kMaxRuleScalars> scalars;
};

static_assert(sizeof(Loan) == 184 || sizeof(void*) != 8, "borrowed.py packs a loan differently");

Matrix MatrixOf(const Tensor* tensor, int64_t rows) {
  if (!tensor) return {};
  return {tensor->Data(), tensor->ElementType(), tensor->Size(tensor->ndim) / rows};
}

// Writes a row number for each entry. Returns false if any lies outside the table.
bool Flatten(const Tensor& indices, const Tensor& param, int32_t* rows) {
  const int64_t count = indices.shape[1];
  uint64_t outside = 0;
  for (int64_t axis = 0; axis < indices.shape[0]; ++axis) {
    const auto* ids = reinterpret_cast<const uint64_t*>(indices.Data()) + axis * count;
    const uint64_t size = param.shape[axis];
    for (int64_t i = 0; i < count; ++i) {
      outside |= ids[i] >= size;
      rows[i] = axis == 0 ? ids[i] : rows[i] * size + ids[i];
    }
  }
  return !outside;
}

Job JobOf(const Loan& loan, const int32_t* rows) {
  const Tensor &param = *loan.param, &indices = *loan.indices;
  Job job;
  job.rule = static_cast<RuleId>(loan.rule), job.flags = loan.flags, job.seed = loan.seed;
  job.arithmetic = param.ElementType() == Type::kF64 ? Type::kF64 : Type::kF32;
  job.scalars = ScalarsOf(loan.scalars.data(), loan.scalars.size());
  job.scalars.history_rows = loan.history ? loan.history->shape[0] : 0;
  job.scalars.history = MatrixOf(loan.history, job.scalars.history_rows);
  job.table_rows = param.Size(indices.shape[0]);
  job.last_axis = param.ndim > indices.shape[0] ? param.shape[param.ndim - 1] : 1;
  job.ids = rows, job.id_count = indices.shape[1];
  job.param = MatrixOf(&param, job.table_rows);
  job.grad = loan.values ? MatrixOf(loan.values, job.id_count)
                         : Matrix(nullptr, job.arithmetic, job.param.width);
  for (int i = 0; i < kMaxStates; ++i) job.state[i] = MatrixOf(loan.state[i], job.table_rows);
  return job;
}

// Two parameters may be views of one tensor.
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

// The signature of torch_parallel_for, from torch's stable C interface. It returns 0 on success.
using ForeignLoop = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

Pool Borrow(ForeignLoop loop, int64_t threads) {
  const auto start = [loop](int64_t count, const Worker& worker) {
    const auto body = [](int64_t begin, int64_t end, void* context) {
      while (begin < end) (*static_cast<const Worker*>(context))(begin++);
    };
    // A worker throws nothing else.
    if (loop(0, count, 1, body, const_cast<Worker*>(&worker)) != 0) throw std::bad_alloc();
  };
  return {threads, start};
}

void StartNewThreads(int64_t count, const Worker& worker) {
  try {
    for (int64_t number = 1; number < count; ++number) std::thread(worker, number).detach();
  } catch (const std::system_error&) {
    // The workers that did start take the others' shares.
  }
  worker(0);
}

enum class Status : int32_t { kDone, kIndexOutside, kNoMemory };

Status StepBorrowed(const std::vector<Loan>& loans, const Pool& pool) {
  size_t total = 0;
  for (const Loan& loan : loans) total += loan.indices->shape[1];
  thread_local std::vector<int32_t> buffer;
  buffer.resize(std::max(buffer.size(), total));

  std::vector<Job> jobs;
  int32_t* rows = buffer.data();
  for (const Loan& loan : loans) {
    if (!Vectorized<Flatten>()(*loan.indices, *loan.param, rows)) return Status::kIndexOutside;
    jobs.push_back(JobOf(loan, rows));
    rows += jobs.back().id_count;
  }
  if (Overlap(jobs)) {
    for (const Job& job : jobs) Run({job}, pool);
  } else {
    Run(jobs, pool);
  }
  return Status::kDone;
}

}  // namespace

// If any index lies outside its table, nothing is written.
extern "C" [[gnu::visibility("default")]] int32_t jaxsparse_step_borrowed(const char* packed,
                                                                          int64_t count,
                                                                          ForeignLoop loop,
                                                                          int64_t threads) {
  try {
    std::vector<Loan> loans(count);
    std::memcpy(loans.data(), packed, count * sizeof(Loan));
    const Pool pool = loop ? Borrow(loop, threads) : Pool{threads, StartNewThreads};
    return static_cast<int32_t>(StepBorrowed(loans, pool));
  } catch (const std::bad_alloc&) {
    return static_cast<int32_t>(Status::kNoMemory);
  }
}

}  // namespace jaxsparse
