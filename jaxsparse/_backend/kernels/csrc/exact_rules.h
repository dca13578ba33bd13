// The kernels of exact AdamW. _optim/skipped_steps.py explains the records and the history.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "rule.h"

namespace jaxsparse {

// Applies the steps that a row has missed.
template <class T>
struct CatchUp : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kRecordPerRow> {
  static constexpr const char* kName = "catch_up";
  static constexpr bool kReadsGrad = false, kReadsParam = true;
  enum Field { kShrink, kPull, kWeight, kKeep1, kKeep2, kAnchor };
  static_assert(kAnchor + 1 == kRecordWidth);

  T eps, clock, period;
  Matrix history;

  explicit CatchUp(Hyper& h)
      : eps(h.Next("eps")),
        clock(h.Next("clock")),
        period(h.Next("period")),
        history(h.History()) {}

  bool Decays(const Row<T>& r) const { return static_cast<T*>(r.third)[kAnchor] < period; }

  // Calls then(i, change of the weight, mu, nu) for each entry.
  template <class F>
  void Run(const Row<T>& r, const F& then) const {
    T* a = static_cast<T*>(r.third);
    const T anchor = a[kAnchor] > 0 ? std::min<T>(a[kAnchor], history.rows - 1) : 0;
    const T* b = RowOf(history, static_cast<int64_t>(anchor), Full<T>{});
    const T gain = a[kKeep1] / std::sqrt(a[kKeep2] + std::numeric_limits<float>::min());
    const T shrink = a[kShrink] + b[kShrink] + a[kShrink] * b[kShrink];
    const T pull = a[kPull] + (a[kPull] * b[kShrink] + gain * b[kPull]);
    const T weight = a[kWeight] + (a[kWeight] * b[kShrink] + a[kKeep1] * b[kWeight]);
    const T keep1 = a[kKeep1] * b[kKeep1], keep2 = a[kKeep2] * b[kKeep2];
    const T floor = eps * (pull / (weight == 0 ? 1 : weight));
    const T now = Decays(r) ? clock : clock + period;
    a[kShrink] = a[kPull] = a[kWeight] = 0, a[kKeep1] = a[kKeep2] = 1, a[kAnchor] = now;
    ForEachEntry(r, [&](int64_t i) {
      const T mu = r.first[i], nu = r.second[i], root = std::sqrt(nu) + floor;
      then(i, shrink * r.param[i] - pull * mu / (root == 0 ? 1 : root), keep1 * mu, keep2 * nu);
    });
  }

  void operator()(Row<T> r) const {
    Run(r, [&](int64_t i, T change, T mu, T nu) {
      r.update[i] = change, r.first[i] = mu, r.second[i] = nu;
    });
  }
};

template <class T>
struct ExactAdamW : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kRecordPerRow> {
  static constexpr const char* kName = "exact_adamw";
  static constexpr bool kReadsParam = true;
  CatchUp<T> catch_up;
  EmaWeights<T> b1, b2;
  T over_c1, over_c2, rate, weight_decay;

  explicit ExactAdamW(Hyper& h)
      : catch_up(h),
        b1(h, "b1"),
        b2(h, "b2"),
        over_c1(1 / h.Next("corrections")),
        over_c2(1 / h.Next("corrections")),
        rate(h.Next("rate")),
        weight_decay(h.Next("weight_decay")) {}
  void operator()(Row<T> r) const {
    const T decay = catch_up.Decays(r) ? weight_decay : 0;
    catch_up.Run(r, [&](int64_t i, T change, T old_mu, T old_nu) {
      const T g = r.grad[i];
      const T mu = r.first[i] = b1.Blend(old_mu, g), nu = r.second[i] = b2.Blend(old_nu, g * g);
      const T direction = mu * over_c1 / (std::sqrt(nu * over_c2) + catch_up.eps);
      r.update[i] = change - rate * (direction + decay * (r.param[i] + change));
    });
  }
};

}  // namespace jaxsparse
