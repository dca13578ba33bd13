// Defines scratch memory that can be kept from call to call, because faulting in fresh pages costs
// more than the sort that uses them.
#pragma once

#include <cstdint>
#include <memory>

namespace jaxsparse {

constexpr int64_t kCacheLine = 64;

// Owns a block of uninitialized memory that is aligned to a cache line and only ever grows.
class Buffer {
 public:
  // Returns room for `count` elements of type T. Growing discards the contents and invalidates
  // earlier pointers. Throws std::bad_alloc if memory runs out.
  template <class T>
  T* Reserve(int64_t count) {
    const int64_t needed = count * sizeof(T) + kCacheLine;
    if (needed > bytes_) {
      *this = Buffer();  // Frees the old block first, so that the two never exist together.
      memory_.reset(new char[needed]);
      bytes_ = needed;
    }
    return Data<T>();
  }

  // Returns the memory of the latest Reserve, as elements of type T.
  template <class T>
  T* Data() const {
    char* start = memory_.get();
    return reinterpret_cast<T*>(start + -reinterpret_cast<uintptr_t>(start) % kCacheLine);
  }

  // Returns the size of the allocation, including the slack for alignment.
  int64_t Bytes() const { return bytes_; }

 private:
  std::unique_ptr<char[]> memory_;
  int64_t bytes_ = 0;
};

}  // namespace jaxsparse
