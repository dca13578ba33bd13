// What the FFI handlers share.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxsparse {

namespace ffi = xla::ffi;

inline Pool Borrow(ffi::ThreadPool& threads) {
  return {std::max<int64_t>(threads.num_threads(), 1),
          [&threads](std::function<void()> task) { threads.Schedule(std::move(task)); }};
}

}  // namespace jaxsparse
