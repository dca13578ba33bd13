// The kernels of exact AdamW. _optim/skipped_steps.py explains the records and the history.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "rules/rule.h"

namespace jaxsparse {

// Applies the steps that a row has missed.
template <class T>
struct CatchUp : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kRecordPerRow> {
  static constexpr const char* kName = "catch_up";
  static constexpr bool kReadsGrad = false, kReadsParam = true;
  enum Field { kShrink, kPull, kWeight, kKeep1, kKeep2, kAnchor };
  static_assert(kAnchor + 1 == kRecordWidth);
  static constexpr T kTiny = std::numeric_limits<float>::min();
  static constexpr T kLate = 0.1464466094067262, kApart = 2.8284271247461903;

  T eps, clock, period;
  Matrix history;
  T b1 = 0.5, full_fading = 0;  // From the betas of the latest step.

  // `ahead` is how far the clock is ahead of the history.
  explicit CatchUp(Hyper& h, int ahead = 0)
      : eps(h.Next("eps")), clock(h.Next("clock")), period(h.Next("period")), history(h.History()) {
    if (history.rows == 0) return;  // Only the signature is being read.
    const T time = clock - 1 - ahead;
    const T* latest = Since(time < 0 ? time + period : time);
    if (!(latest[kKeep1] > 0 && latest[kKeep1] < 1 && latest[kKeep2] > 0)) return;
    b1 = latest[kKeep1];
    full_fading = (1 - latest[kKeep2]) / latest[kKeep2] * std::sqrt(b1) / (1 - b1);
  }

  const T* Since(T time) const {
    const T row = time > 0 ? std::min<T>(time, history.rows - 1) : 0;
    return RowOf(history, static_cast<int64_t>(row), Full<T>{});
  }

  // What `_denominator` adds to sqrt(nu): floor + bend / (sqrt(nu) + zero).
  struct EpsTerms {
    T floor, bend, zero;
  };

  EpsTerms PlaceEps(T mean, T keep1) const {
    const T cut = std::sqrt(std::min<T>(keep1 / b1, 1) + kTiny);
    const T fading = full_fading * ((1 - cut) / (1 + cut));
    const T squares_apart = kApart * fading * (1 + 2 * fading);
    const T root = std::sqrt(mean * mean + (1 - 2 * kLate) * squares_apart + kTiny);
    const T apart = std::min<T>(squares_apart / (mean + root), 4 * mean);
    const T early = mean - kLate * apart, late = mean + (1 - kLate) * apart;
    const T zero = early * (late / (mean == 0 ? 1 : mean));
    return {eps * (early + late - zero), eps * (early - zero) * (eps * (late - zero)),
            eps * zero + kTiny};
  }

  bool Decays(const Row<T>& r) const { return static_cast<T*>(r.third)[kAnchor] < period; }

  // Calls then(i, change of the weight, mu, nu) for each entry.
  template <class F>
  void Run(const Row<T>& r, const F& then) const {
    T* a = static_cast<T*>(r.third);
    const T* b = Since(a[kAnchor]);
    const T gain = a[kKeep1] / std::sqrt(a[kKeep2] + kTiny);
    const T shrink = a[kShrink] + b[kShrink] + a[kShrink] * b[kShrink];
    const T pull = a[kPull] + (a[kPull] * b[kShrink] + gain * b[kPull]);
    const T weight = a[kWeight] + (a[kWeight] * b[kShrink] + a[kKeep1] * b[kWeight]);
    const T keep1 = a[kKeep1] * b[kKeep1], keep2 = a[kKeep2] * b[kKeep2];
    const T now = Decays(r) ? clock : clock + period;
    a[kShrink] = a[kPull] = a[kWeight] = 0, a[kKeep1] = a[kKeep2] = 1, a[kAnchor] = now;
    if (pull == 0) {  // As for a row that was caught up before its step.
      ForEachEntry(r, [&](int64_t i) {
        then(i, shrink * r.param[i], keep1 * r.first[i], keep2 * r.second[i]);
      });
      return;
    }
    const EpsTerms terms = PlaceEps(pull / (weight == 0 ? 1 : weight), keep1);
    ForEachEntry(r, [&](int64_t i) {
      const T mu = r.first[i], nu = r.second[i], plain = std::sqrt(nu);
      const T root = plain + terms.floor + terms.bend / (plain + terms.zero);
      then(i, shrink * r.param[i] - pull * mu / (root == 0 ? 1 : root), keep1 * mu, keep2 * nu);
    });
  }

  void operator()(Row<T> r) const {
    if (static_cast<T*>(r.third)[kAnchor] < 0) {  // The row is paused.
      ForEachEntry(r, [&](int64_t i) { r.update[i] = -0.0; });
      return;
    }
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
      : catch_up(h, 1),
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
