// Describes one table's step as the kernels see it. Job mirrors the class in _backend/job.py, and
// kernels/abi.py has the same numbers for the enums and limits.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/matrix.h"

namespace jaxsparse {

// Says what becomes of the update.
// - kUpdate: it is written to `result`, whose padding rows may hold anything.
// - kCleared: the same, with zeros in the padding rows.
// - kSquaredNorms: as kCleared, with each row's sum of squares in place of the row.
// - kAdd: it is added to `param` in place.
enum class Output : int32_t { kUpdate, kCleared, kSquaredNorms, kAdd };

// Lists the bits of Job::flags.
enum Flag : int32_t {
  kSummed = 1,       // The ids are sorted and distinct, with padding last.
  kNegate = 2,       // The gradient changes sign.
  kL2 = 4,           // The gradient gains l2 * param.
  kDecay = 8,        // The direction gains decay * param.
  kStochastic = 16,  // A half-precision parameter is rounded stochastically.
};

constexpr int kMaxStates = 3;
constexpr int kMaxHyperparameters = 13;

// Holds the numbers that all rows of a step share. They arrive in the order of the fields.
struct Scalars {
  static constexpr size_t kCount = 3 + kMaxHyperparameters;

  double scale = 1, decay = 0, l2 = 0;
  std::array<double, kMaxHyperparameters> hyper = {};  // In the order that the rule reads them.
  // The table in which exact AdamW looks up a row's pending steps. See rules/exact.h.
  Matrix history;

  Scalars() = default;
  // Reads `count` numbers, at least three, from `values`: scale, decay, l2 and the hyperparameters.
  template <class T>
  Scalars(const T* values, size_t count, const Matrix& history)
      : scale(values[0]), decay(values[1]), l2(values[2]), history(history) {
    std::copy(values + 3, values + std::min(count, kCount), hyper.begin());
  }
};

// Holds a sparse gradient whose repeated ids need not be summed yet. Entry i adds weights[i] *
// values[source[i]] to row ids[i]. Without `source` it takes values[i], and without `weights` the
// weight is 1. An id outside the table is padding.
struct Entries {
  int64_t count = 0;
  const int32_t* ids = nullptr;
  const int32_t* source = nullptr;
  Matrix values;   // Has the table's width even if the rule reads no gradient.
  Matrix weights;  // One column, in the compute dtype.

  // Returns whether entries share or scale rows of `values`, as in a pooled lookup's gradient.
  bool Factored() const { return source || weights.data; }
};

struct Kernel;

// Describes one table's step: sum the gradient's entries by row, apply the rule to each touched
// row, and write the update where `output` says. A Job owns none of the memory that it points to.
struct Job {
  const Kernel* kernel = nullptr;  // The rule.
  Output output = Output::kUpdate;
  int32_t flags = 0;
  Type compute_dtype = Type::kF32;
  Scalars scalars;
  std::array<uint32_t, 2> seed = {};  // For stochastic rounding.

  int64_t table_rows = 0;
  // The length of the table's last axis. Row-wise state has one number for this many columns.
  int64_t last_axis = 1;
  Entries grad;
  Matrix param;
  std::array<Matrix, kMaxStates> state;  // The rule's state arrays, which are updated in place.

  // Receives one row for each touched row of the table, followed by padding. Absent for kAdd.
  Matrix result;
  // Receives the id of each row of `result`. Null under kSummed, where those are the gradient's
  // ids.
  int32_t* result_rows = nullptr;

  // Returns whether any bit of `flag` is set.
  bool Has(int32_t flag) const { return (flags & flag) != 0; }
};

}  // namespace jaxsparse
