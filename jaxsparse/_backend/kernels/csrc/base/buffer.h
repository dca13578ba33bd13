// Scratch memory that is kept from call to call, since fresh pages cost more than a sort.
#pragma once

#include <cstdint>
#include <memory>

namespace jaxsparse {

constexpr int64_t kCacheLine = 64;

class Buffer {
 public:
  // Room for `count` elements, beginning at a cache line. Growing discards the contents.
  template <class T>
  T* Reserve(int64_t count) {
    const int64_t needed = count * sizeof(T) + kCacheLine;
    if (needed > bytes_) {
      *this = Buffer();
      memory_.reset(new char[needed]);
      bytes_ = needed;
    }
    return Data<T>();
  }

  template <class T>
  T* Data() const {
    char* start = memory_.get();
    return reinterpret_cast<T*>(start + -reinterpret_cast<uintptr_t>(start) % kCacheLine);
  }

  int64_t Bytes() const { return bytes_; }

 private:
  std::unique_ptr<char[]> memory_;
  int64_t bytes_ = 0;
};

}  // namespace jaxsparse
