// Reads another framework's tensors and borrows its threads, for the entry points in dlpack_*.cc.
// kernels/dlpack.py calls those, and states what each tensor must be like.
//
// Every entry point ends with the arguments `loop` and `threads` (see PoolOf). It returns a
// Failure, which is negative, or else a count or zero. An optional tensor is null when absent.
#pragma once

#include <cstdint>
#include <cstring>
#include <new>
#include <thread>
#include <vector>

#include "base/matrix.h"
#include "base/parallel.h"
#include "step/pooled_gradient.h"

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

template <class T>
T* DataOf(const Tensor* tensor) {
  return tensor ? reinterpret_cast<T*>(tensor->base + tensor->byte_offset) : nullptr;
}

// Views a contiguous tensor as a matrix of `rows` rows. A null tensor gives an absent matrix.
inline Matrix MatrixOf(const Tensor* tensor, int64_t rows) {
  if (!tensor) return {};
  return {DataOf<char>(tensor), tensor->ElementType(), rows, tensor->Size() / rows};
}

inline Matrix MatrixOf(const Tensor* tensor) {
  return MatrixOf(tensor, tensor ? tensor->shape[0] : 0);
}

// The signature of torch_parallel_for, from torch's stable C interface.
using HostLoop = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                             void (*body)(int64_t begin, int64_t end, void* context),
                             void* context);

// Returns a pool of `threads` threads that runs on the framework's parallel `loop`. If `loop` is
// null, the pool starts new threads for each parallel loop.
inline Pool PoolOf(HostLoop loop, int64_t threads) {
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
enum Failure : int64_t { kIndexOutside = -1, kNoMemory = -2, kBadOffsets = -3 };

// Returns f(), or kNoMemory if an allocation fails. An exception must not unwind into Python.
template <class F>
int64_t Guarded(const F& f) {
  try {
    return f();
  } catch (const std::bad_alloc&) {
    return kNoMemory;
  }
}

// Returns the `count` structs that kernels/packing.py has packed at `bytes`, which may be
// unaligned.
template <class Packed>
std::vector<Packed> Unpack(const char* bytes, int64_t count) {
  std::vector<Packed> items(count);
  if (count > 0) std::memcpy(static_cast<void*>(items.data()), bytes, count * sizeof(Packed));
  return items;
}

// Returns the struct that is packed at `bytes`, and advances `bytes` past it.
template <class Packed>
Packed Take(const char*& bytes) {
  Packed item;
  std::memcpy(static_cast<void*>(&item), bytes, sizeof item);
  bytes += sizeof item;
  return item;
}

// Holds a checked batch, and a matrix with a row for each of a feature's bags: the output of a
// lookup, or its gradient.
struct PackedLookup {
  int32_t *ids, *offsets;
  const void* weights;
  int64_t id_count, bag_count;  // Of all features together.
  Matrix rows;

  Bags AllBags() const { return {bag_count, id_count, ids, offsets, weights}; }
};

// Holds one feature's share of a lookup's gradient.
struct PackedShare {
  PackedLookup lookup;
  Placement placement;
};

static_assert(sizeof(PackedShare) == 104 || sizeof(void*) != 8, "packing.py packs it differently");

// Returns the PackedShares in the next `size` of `bytes` as gradients for a table of `width`
// columns, and advances `bytes` past them.
inline std::vector<PooledGradient> TakeShares(const char*& bytes, int64_t size, int64_t width) {
  std::vector<PooledGradient> gradients;
  for (const char* end = bytes + size; bytes < end;) {
    const auto [lookup, placement] = Take<PackedShare>(bytes);
    const Matrix values = placement.Columns(lookup.rows, width);
    gradients.push_back(
        {lookup.AllBags(), placement.input * values.rows, values, placement.mean != 0});
  }
  return gradients;
}

}  // namespace jaxsparse
