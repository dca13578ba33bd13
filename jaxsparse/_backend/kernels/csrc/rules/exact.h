// Defines the kernels of exact AdamW, which gives the results of dense AdamW while touching few
// rows.
//
// Dense AdamW moves a row even in steps that give it no gradient. Exact AdamW leaves those steps
// pending, and applies them all at once when the row is next needed. Five numbers describe any run
// of pending steps. Each row's record holds such a run and an anchor, the time at which that run
// ends. The history holds the run from each time until the present. A row's pending steps are
// therefore its record followed by the history since its anchor.
// _optim/exact_adamw/skipped_steps.py derives the formulas and has their XLA form.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "rules/rule.h"

namespace jaxsparse {

// Applies a row's pending steps. The state arrays are mu, nu and the record.
template <class T>
struct CatchUp : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kRecordPerRow> {
  static constexpr const char* kName = "catch_up";
  static constexpr bool kReadsGrad = false, kReadsParam = true;
  // The columns of a record. A row of the history has the first five.
  enum Field { kShrink, kPull, kWeight, kKeep1, kKeep2, kAnchor };
  static_assert(kAnchor + 1 == kRecordWidth);
  static constexpr T kTiny = std::numeric_limits<float>::min();
  // Two-point Gauss-Laguerre quadrature: the later point's weight, and the distance between the
  // two.
  static constexpr T kLate = 0.1464466094067262, kApart = 2.8284271247461903;

  T eps, clock, period;
  Matrix history;
  T b1 = 0.5, full_fading = 0;  // From the betas of the latest step.

  // `ahead` is the number of steps by which the clock is ahead of the history: 1 during a step.
  explicit CatchUp(Hyper& h, int ahead = 0)
      : eps(h.Next("eps")), clock(h.Next("clock")), period(h.Next("period")), history(h.History()) {
    if (history.rows == 0) return;  // SignatureOf constructs the rule without a history.
    const T time = clock - 1 - ahead;
    const T* latest = Since(time < 0 ? time + period : time);
    if (!(latest[kKeep1] > 0 && latest[kKeep1] < 1 && latest[kKeep2] > 0)) return;
    b1 = latest[kKeep1];
    full_fading = (1 - latest[kKeep2]) / latest[kKeep2] * std::sqrt(b1) / (1 - b1);
  }

  // Returns the run of steps from `time` until the present. `time` is clamped to the history.
  const T* Since(T time) const {
    const T row = time > 0 ? std::min<T>(time, history.rows - 1) : 0;
    return RowOf(history, static_cast<int64_t>(row), Full<T>{});
  }

  // Holds what eps adds to sqrt(nu) over a run: floor + bend / (sqrt(nu) + zero). These are the
  // terms of `_denominator` in skipped_steps.py that all columns of a row share.
  struct EpsTerms {
    T floor, bend, zero;
  };

  // Returns the terms for a run in which eps counts `mean` times on average, and which multiplies
  // mu by `keep1`.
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

  // Returns whether weight decay applies to a row that is not paused. A row without weight decay
  // has `period` added to its anchor.
  bool Decays(const Row<T>& r) const { return static_cast<T*>(r.third)[kAnchor] < period; }

  // Applies the pending steps of row `r`, and resets its record to none, anchored at the present.
  // Calls then(i, change of the weight, new mu, new nu) for each column i, to store the results.
  template <class F>
  void ApplyPending(const Row<T>& r, const F& then) const {
    T* record = static_cast<T*>(r.third);
    const T* since = Since(record[kAnchor]);
    const T gain = record[kKeep1] / std::sqrt(record[kKeep2] + kTiny);
    const T shrink = record[kShrink] + since[kShrink] + record[kShrink] * since[kShrink];
    const T pull = record[kPull] + (record[kPull] * since[kShrink] + gain * since[kPull]);
    const T weight =
        record[kWeight] + (record[kWeight] * since[kShrink] + record[kKeep1] * since[kWeight]);
    const T keep1 = record[kKeep1] * since[kKeep1], keep2 = record[kKeep2] * since[kKeep2];
    const T now = Decays(r) ? clock : clock + period;
    record[kShrink] = record[kPull] = record[kWeight] = 0, record[kKeep1] = record[kKeep2] = 1,
    record[kAnchor] = now;
    if (pull == 0) {  // The usual case for a row that was caught up before its step.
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
    // A negative anchor marks a paused row. Its update is -0.0, since adding that changes no bit.
    if (static_cast<T*>(r.third)[kAnchor] < 0) {
      ForEachEntry(r, [&](int64_t i) { r.update[i] = -0.0; });
      return;
    }
    ApplyPending(r, [&](int64_t i, T change, T mu, T nu) {
      r.update[i] = change, r.first[i] = mu, r.second[i] = nu;
    });
  }
};

// Applies a row's pending steps and then one AdamW step with its gradient, in a single pass.
template <class T>
struct ExactAdamW : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kRecordPerRow> {
  static constexpr const char* kName = "exact_adamw";
  static constexpr bool kReadsParam = true;
  CatchUp<T> catch_up;
  EmaWeights<T> b1, b2;
  T inverse_c1, inverse_c2, rate, weight_decay;

  explicit ExactAdamW(Hyper& h)
      : catch_up(h, 1),
        b1(h, "b1"),
        b2(h, "b2"),
        inverse_c1(1 / h.Next("corrections")),
        inverse_c2(1 / h.Next("corrections")),
        rate(h.Next("rate")),
        weight_decay(h.Next("weight_decay")) {}
  void operator()(Row<T> r) const {
    const T decay = catch_up.Decays(r) ? weight_decay : 0;
    catch_up.ApplyPending(r, [&](int64_t i, T change, T old_mu, T old_nu) {
      const T g = r.grad[i];
      const T mu = r.first[i] = b1.Blend(old_mu, g), nu = r.second[i] = b2.Blend(old_nu, g * g);
      const T direction = mu * inverse_c1 / (std::sqrt(nu * inverse_c2) + catch_up.eps);
      r.update[i] = change - rate * (direction + decay * (r.param[i] + change));
    });
  }
};

}  // namespace jaxsparse
