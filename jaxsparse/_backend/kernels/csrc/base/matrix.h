// Defines views of arrays that the caller owns, and the formats that their numbers are stored in.
#pragma once

#include <cstdint>

#include "base/half.h"

namespace jaxsparse {

enum class Type : int32_t { kF32, kF64, kBF16, kF16, kI32 };

// Returns the size of one element of `type`, in bytes.
constexpr int64_t SizeOf(Type type) {
  return type == Type::kF64 ? 8 : type == Type::kBF16 || type == Type::kF16 ? 2 : 4;
}

// Views a row-major array. An absent operand is a Matrix with null `data` and zero `width`.
struct Matrix {
  char* data = nullptr;
  Type type = Type::kF32;
  int64_t rows = 0, width = 0;
  int64_t row_bytes = 0;  // The stride from one row to the next.

  Matrix() = default;
  // Views `rows` contiguous rows of `width` elements at `data`.
  Matrix(void* data, Type type, int64_t rows, int64_t width)
      : data(static_cast<char*>(data)),
        type(type),
        rows(rows),
        width(width),
        row_bytes(width * SizeOf(type)) {}

  // Returns the address of `row`, without checking bounds.
  char* Row(int64_t row) const { return data + row * row_bytes; }
  // Returns whether the elements are bfloat16 or float16.
  bool IsHalf() const { return SizeOf(type) == 2; }
};

// Describes the storage format of a matrix that is already in the compute dtype T, so that both
// conversions do nothing. base/half.h has the half-precision formats, with the same interface.
template <class T>
struct Full {
  using Stored = T;
  static T Widen(T x) { return x; }
  static T Nearest(T x) { return x; }
};

// Calls f with the storage format of `matrix` and returns its result. A matrix that is not in half
// precision must be in the compute dtype T.
template <class T, class F>
auto WithFormat(const Matrix& matrix, const F& f) {
  if (matrix.type == Type::kBF16) return f(BFloat16{});
  if (matrix.type == Type::kF16) return f(Float16{});
  return f(Full<T>{});
}

// Returns a typed pointer to `row` of a matrix that is stored in Format, without checking bounds.
template <class Format>
typename Format::Stored* RowOf(const Matrix& matrix, int64_t row, Format) {
  return reinterpret_cast<typename Format::Stored*>(matrix.Row(row));
}

}  // namespace jaxsparse
