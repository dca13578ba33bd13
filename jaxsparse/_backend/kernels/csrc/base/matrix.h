// Arrays in somebody else's memory, and the formats that their numbers are stored in.
#pragma once

#include <cstdint>

#include "base/half.h"

namespace jaxsparse {

enum class Type : int32_t { kF32, kF64, kBF16, kF16, kI32 };

constexpr int64_t SizeOf(Type type) {
  return type == Type::kF64 ? 8 : type == Type::kBF16 || type == Type::kF16 ? 2 : 4;
}

// Row-major. An absent one has no data and no width.
struct Matrix {
  char* data = nullptr;
  Type type = Type::kF32;
  int64_t rows = 0, width = 0;
  int64_t row_bytes = 0;

  Matrix() = default;
  Matrix(void* data, Type type, int64_t rows, int64_t width)
      : data(static_cast<char*>(data)),
        type(type),
        rows(rows),
        width(width),
        row_bytes(width * SizeOf(type)) {}

  char* Row(int64_t row) const { return data + row * row_bytes; }
  bool IsHalf() const { return SizeOf(type) == 2; }
};

// The format of a matrix that is stored in the type of the arithmetic. The others are in half.h.
template <class T>
struct Full {
  using Stored = T;
  static T Widen(T x) { return x; }
  static T Nearest(T x) { return x; }
};

// Calls f with the matrix's format, which is a half one or else that of the arithmetic.
template <class T, class F>
auto WithFormat(const Matrix& matrix, const F& f) {
  if (matrix.type == Type::kBF16) return f(BFloat16{});
  if (matrix.type == Type::kF16) return f(Float16{});
  return f(Full<T>{});
}

template <class Format>
typename Format::Stored* RowOf(const Matrix& matrix, int64_t row, Format) {
  return reinterpret_cast<typename Format::Stored*>(matrix.Row(row));
}

}  // namespace jaxsparse
