// Defines the kernel that brings a row's moving average up to the present.
// _tables/tracking/average.py explains the method and has its XLA form.
#pragma once

#include <cmath>
#include <cstdint>

#include "rules/rule.h"

namespace jaxsparse {

// Lets a row's average take in the steps since the row last changed. The state arrays are the
// average and the number of steps that it holds, which is negative if the average has not started.
template <class T>
struct CatchUpAverage : State<Holds::kNumberPerEntry, Holds::kNothing, Holds::kCountPerRow> {
  static constexpr const char* kName = "catch_up_average";
  static constexpr bool kReadsGrad = false, kReadsParam = true;
  double log_decay;
  int32_t high, low;  // The two halves of the step count, which a float could not hold whole.

  explicit CatchUpAverage(Hyper& h)
      : log_decay(h.Next("log_decay")), high(h.Next("count")), low(h.Next("count")) {}
  void operator()(Row<T> r) const {
    int32_t& steps = *static_cast<int32_t*>(r.third);
    const int32_t count = high << 16 | low;
    // In double precision the difference keeps its digits, and exp is faster than expm1.
    const T share = steps < 0 ? 1 : 1 - std::exp((count - steps) * log_decay);
    steps = count;
    ForEachEntry(
        r, [&](int64_t i) { r.first[i] += share * (r.param[i] - r.first[i]), r.update[i] = 0; });
  }
};

}  // namespace jaxsparse
