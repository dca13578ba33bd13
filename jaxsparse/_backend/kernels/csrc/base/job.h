// What a kernel is asked to do to one table. It mirrors Job in _backend/job.py, and abi.py has the
// same numbers for the enums.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/matrix.h"

namespace jaxsparse {

enum class Output : int32_t { kUpdate, kCleared, kSquaredNorms, kAdd };

enum Flag : int32_t {
  kSummed = 1,       // The ids are sorted and distinct, with padding last.
  kNegate = 2,       // The gradient changes sign.
  kL2 = 4,           // The gradient gains l2 * param.
  kDecay = 8,        // The direction gains decay * param.
  kStochastic = 16,  // A half-precision parameter is rounded stochastically.
};

constexpr int kMaxStates = 3;
constexpr int kMaxHyperparameters = 13;

struct Scalars {
  static constexpr size_t kCount = 3 + kMaxHyperparameters;

  double scale = 1, decay = 0, l2 = 0;
  std::array<double, kMaxHyperparameters> hyper = {};  // In the order that the rule reads them.
  Matrix history;  // What the exact rules look up; see skipped_steps.py.

  Scalars() = default;
  template <class T>
  Scalars(const T* values, size_t count, const Matrix& history)
      : scale(values[0]), decay(values[1]), l2(values[2]), history(history) {
    std::copy(values + 3, values + std::min(count, kCount), hyper.begin());
  }
};

// Entry i adds weights[i] * values[source[i]] to row ids[i]. Without `source` it takes values[i].
struct Entries {
  int64_t count = 0;
  const int32_t* ids = nullptr;
  const int32_t* source = nullptr;
  Matrix values;   // They have a width even if the rule reads none.
  Matrix weights;  // One column, in the type of the arithmetic.

  bool Factored() const { return source || weights.data; }
};

struct Kernel;

struct Job {
  const Kernel* kernel = nullptr;
  Output output = Output::kUpdate;
  int32_t flags = 0;
  Type arithmetic = Type::kF32;
  Scalars scalars;
  std::array<uint32_t, 2> seed = {};

  int64_t table_rows = 0;
  int64_t last_axis = 1;  // State of one number a row has one for this many columns.
  Entries grad;
  Matrix param;
  std::array<Matrix, kMaxStates> state;

  // Unless the parameter is written: a slot for each touched row, and then spare ones.
  Matrix result;
  int32_t* result_rows = nullptr;  // Null if the ids are summed, since they are the rows.

  bool Has(int32_t flag) const { return (flags & flag) != 0; }
};

}  // namespace jaxsparse
