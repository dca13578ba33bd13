// What a kernel is asked to do to one table. The enums' values are shared with _protocol.py.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace jaxsparse {

enum class Type : int32_t { kF32, kF64, kBF16, kF16, kI32 };

enum class RuleId : int32_t {
  kIdentity,
  kMomentum,
  kNesterovMomentum,
  kAdam,
  kNesterovAdam,
  kPerRowAdam,
  kPerRowNesterovAdam,
  kAdagrad,
  kAdagradEpsOutside,
  kRowwiseAdagrad,
  kPartialRowwiseAdam,
  kFtrl,
  kCatchUp,
  kExactAdamW,
};

enum Flag : int32_t {
  kSummed = 1,        // The ids are sorted and distinct, with padding last.
  kZeroPadding = 2,   // Spare slots of the update are cleared.
  kNegate = 4,        // The gradient changes sign.
  kL2 = 8,            // The gradient gains l2 * param.
  kDecay = 16,        // The direction gains decay * param.
  kAddToParam = 32,   // The update is added to the parameter.
  kAssignParam = 64,  // The update replaces the parameter's row.
  kStochastic = 128,  // A half-precision parameter is rounded stochastically.
  kRuleReadsParam = 256,
};

constexpr int64_t SizeOf(Type type) {
  return type == Type::kF64 ? 8 : type == Type::kBF16 || type == Type::kF16 ? 2 : 4;
}

// A row-major matrix in somebody else's memory. An absent one has no data and no width.
struct Matrix {
  char* data = nullptr;
  Type type = Type::kF32;
  int64_t width = 0;
  int64_t row_bytes = 0;

  Matrix() = default;
  Matrix(void* data, Type type, int64_t width)
      : data(static_cast<char*>(data)), type(type), width(width), row_bytes(width * SizeOf(type)) {}

  char* Row(int64_t row) const { return data + row * row_bytes; }
};

// The format of a matrix that is stored in the type of the arithmetic. The others are in half.h.
template <class T>
struct Full {
  using Stored = T;
  static T Widen(T x) { return x; }
  static T Nearest(T x) { return x; }
};

template <class Format>
typename Format::Stored* RowOf(const Matrix& matrix, int64_t row, Format) {
  return reinterpret_cast<typename Format::Stored*>(matrix.Row(row));
}

constexpr int kMaxStates = 3;
constexpr int kMaxRuleScalars = 11;

struct Scalars {
  double scale = 1, decay = 0, l2 = 0;
  std::array<double, kMaxRuleScalars> rule = {};
  Matrix history;  // What the exact rules look up; see lag.py.
  int64_t history_rows = 0;
};

template <class T>
Scalars ScalarsOf(const T* values, size_t count) {
  Scalars scalars;
  scalars.scale = values[0], scalars.decay = values[1], scalars.l2 = values[2];
  std::copy(values + 3, values + count, scalars.rule.begin());
  return scalars;
}

struct Job {
  RuleId rule = RuleId::kIdentity;
  int32_t flags = 0;
  Type arithmetic = Type::kF32;
  Scalars scalars;
  std::array<uint32_t, 2> seed = {};

  int64_t table_rows = 0;
  int64_t last_axis = 1;  // State of one number a row has one for this many columns.
  const int32_t* ids = nullptr;
  int64_t id_count = 0;
  Matrix grad, param;  // The gradient has a width even if the rule reads none.
  std::array<Matrix, kMaxStates> state;

  // Optional outputs, with `slots` rows each.
  int64_t slots = 0;
  int32_t* rows_out = nullptr;
  Matrix update;

  bool Has(int32_t flag) const { return (flags & flag) != 0; }
};

}  // namespace jaxsparse
