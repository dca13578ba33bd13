// Twins of the rules in _optim/. Each is built from its scalars, in the order that _protocol.py
// lists them, and writes scale * direction for one row.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "job.h"
#include "loops.h"

namespace jaxsparse {

// One row of every operand. `update` may be `grad` itself. Those that a rule lacks are null.
template <class T>
struct Row {
  int64_t size;
  const T* grad;
  const T* param;
  T* first;
  T* second;
  void* third;  // A count or a record for the row.
  T* update;
  const T *later_first, *later_second;  // The same place in a row whose turn is near.
};

template <class T>
struct Decay {
  T keep, take;

  Decay(const Scalars& s, int at) : keep(s.rule[at]), take(s.rule[at + 1]) {}
  T Blend(T average, T sample) const { return take * sample + keep * average; }
};

// Partial sums in a fixed number of lanes: vectorizable, and the same on every instruction set.
template <class T>
T MeanSquare(const T* x, int64_t size) {
  T lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += x[i + lane] * x[i + lane];
  }
  T quarter[kLanes / 4];
#pragma omp simd
  for (int lane = 0; lane < kLanes / 4; ++lane) {
    quarter[lane] = (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12]);
  }
  T sum = (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
  for (; i < size; ++i) sum += x[i] * x[i];
  return sum / static_cast<T>(size);
}

// What a table of state has a number or a record for. A row is one run of the table's last axis.
enum class Per { kNothing, kEntry, kRow };

constexpr int64_t Numbers(Per per, int64_t row_size) {
  return per == Per::kEntry ? row_size : per == Per::kRow;
}

template <Per kA = Per::kNothing, Per kB = Per::kNothing, Per kC = Per::kNothing>
struct Keeps {
  static constexpr Per kFirst = kA, kSecond = kB, kThird = kC;
  static constexpr bool kRowwise = kA == Per::kRow || kB == Per::kRow || kC == Per::kRow;

  template <class T, class F>
  static void ForEachEntry(const Row<T>& r, const F& f) {
    const Later<T> first{r.later_first}, second{r.later_second};
    const Stream<T> update{r.update};
    if constexpr (kA != Per::kEntry) {
      ForEach(r.size, f, update);
    } else if constexpr (kB != Per::kEntry) {
      ForEach(r.size, f, first, update);
    } else {
      ForEach(r.size, f, first, second, update);
    }
  }
};

template <class T>
struct Identity : Keeps<> {
  T scale;

  explicit Identity(const Scalars& s) : scale(s.scale) {}
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) { r.update[i] = scale * r.grad[i]; });
  }
};

template <class T, bool kNesterov>
struct Momentum : Keeps<Per::kEntry> {
  T scale;
  Decay<T> decay;

  explicit Momentum(const Scalars& s) : scale(s.scale), decay(s, 0) {}
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) {
      const T g = r.grad[i], trace = r.first[i] = decay.Blend(r.first[i], g);
      r.update[i] = scale * (kNesterov ? g + decay.keep * trace : trace);
    });
  }
};

template <class T, bool kNesterov>
struct Adam : Keeps<Per::kEntry, Per::kEntry> {
  T scale;
  Decay<T> b1, b2;
  T eps, eps_root;
  T over_c1, over_c2, over_c1_next;

  explicit Adam(const Scalars& s)
      : scale(s.scale), b1(s, 0), b2(s, 2), eps(s.rule[4]), eps_root(s.rule[5]) {
    Correct(s.rule[6], s.rule[7], s.rule[8]);
  }
  void Correct(T c1, T c2, T c1_next) {
    over_c1 = 1 / c1, over_c2 = 1 / c2, over_c1_next = 1 / c1_next;
  }
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) {
      const T g = r.grad[i];
      const T mu = r.first[i] = b1.Blend(r.first[i], g);
      const T nu = r.second[i] = b2.Blend(r.second[i], g * g);
      const T mu_hat = kNesterov ? b1.Blend(mu * over_c1_next, g * over_c1) : mu * over_c1;
      r.update[i] = scale * (mu_hat / (std::sqrt(nu * over_c2 + eps_root) + eps));
    });
  }
};

template <class T, bool kNesterov>
struct PerRowAdam : Keeps<Per::kEntry, Per::kEntry, Per::kRow> {
  Adam<T, kNesterov> adam;

  explicit PerRowAdam(const Scalars& s) : adam(s) {}
  void operator()(Row<T> r) const {
    int32_t& touches = *static_cast<int32_t*>(r.third);
    touches += touches < std::numeric_limits<int32_t>::max();
    const T count = static_cast<T>(touches), power = std::pow(adam.b1.keep, count);
    Adam<T, kNesterov> own = adam;
    own.Correct(1 - power, 1 - std::pow(adam.b2.keep, count), 1 - power * adam.b1.keep);
    own(r);
  }
};

template <class T, bool kEpsInSqrt>
struct Adagrad : Keeps<Per::kEntry> {
  T scale, eps;

  explicit Adagrad(const Scalars& s) : scale(s.scale), eps(s.rule[0]) {}
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) {
      const T g = r.grad[i], sum = r.first[i] += g * g;
      const T root = kEpsInSqrt ? std::sqrt(sum + eps) : std::sqrt(sum) + eps;
      const T inverse = 1 / root;
      r.update[i] = scale * (((kEpsInSqrt ? sum : root) > 0 ? inverse : 0) * g);
    });
  }
};

template <class T>
struct RowwiseAdagrad : Keeps<Per::kRow> {
  T scale, eps;

  explicit RowwiseAdagrad(const Scalars& s) : scale(s.scale), eps(s.rule[0]) {}
  void operator()(Row<T> r) const {
    const T root = std::sqrt(*r.first += MeanSquare(r.grad, r.size)) + eps;
    const T factor = root == 0 ? 0 : scale / root;
    ForEachEntry(r, [&](int64_t i) { r.update[i] = factor * r.grad[i]; });
  }
};

template <class T>
struct PartialRowwiseAdam : Keeps<Per::kEntry, Per::kRow> {
  T scale;
  Decay<T> b1, b2;
  T eps, c1, c2;

  explicit PartialRowwiseAdam(const Scalars& s)
      : scale(s.scale), b1(s, 0), b2(s, 2), eps(s.rule[4]), c1(s.rule[5]), c2(s.rule[6]) {}
  void operator()(Row<T> r) const {
    const T nu = *r.second = b2.Blend(*r.second, MeanSquare(r.grad, r.size));
    const T factor = scale / (c1 * (std::sqrt(nu / c2) + eps));
    ForEachEntry(r, [&](int64_t i) {
      r.update[i] = factor * (r.first[i] = b1.Blend(r.first[i], r.grad[i]));
    });
  }
};

template <class T>
struct Ftrl : Keeps<Per::kEntry, Per::kEntry> {
  T rate, l1, l2, beta;

  explicit Ftrl(const Scalars& s)
      : rate(s.rule[0]), l1(s.rule[1]), l2(s.rule[2]), beta(s.rule[3]) {}
  void operator()(Row<T> r) const {
    if (rate == 0) return static_cast<void>(std::fill_n(r.update, r.size, T{0}));
    ForEachEntry(r, [&](int64_t i) {
      const T g = r.grad[i], w = r.param[i], old_root = std::sqrt(r.second[i]);
      const T root = std::sqrt(r.second[i] += g * g);
      const T z = r.first[i] += g - (root - old_root) * w / rate;
      const T curvature = (beta + root) / rate + 2 * l2;
      const T clipped = z < -l1 ? -l1 : z > l1 ? l1 : z;
      const T change = (clipped - z) / curvature - w;
      r.update[i] = curvature == 0 ? 0 : change;
    });
  }
};

// Applies the steps that a row has missed. Its scalars are eps, the clock and the clock's period.
template <class T>
struct CatchUp : Keeps<Per::kEntry, Per::kEntry, Per::kRow> {
  enum Field { kShrink, kPull, kWeight, kKeep1, kKeep2, kAnchor };

  T eps, clock, period;
  const T* history;
  T last_anchor;

  explicit CatchUp(const Scalars& s)
      : eps(s.rule[0]),
        clock(s.rule[1]),
        period(s.rule[2]),
        history(reinterpret_cast<const T*>(s.history.data)),
        last_anchor(s.history_rows - 1) {}

  bool Decays(const Row<T>& r) const { return static_cast<T*>(r.third)[kAnchor] < period; }

  // Calls then(i, change of the weight, mu, nu) for each entry.
  template <class F>
  void Run(const Row<T>& r, const F& then) const {
    T* a = static_cast<T*>(r.third);
    const T anchor = a[kAnchor] > 0 ? std::min(a[kAnchor], last_anchor) : 0;
    const T* b = history + static_cast<int64_t>(anchor) * kAnchor;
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
struct ExactAdamW : Keeps<Per::kEntry, Per::kEntry, Per::kRow> {
  CatchUp<T> catch_up;
  Decay<T> b1, b2;
  T over_c1, over_c2, rate, weight_decay;

  explicit ExactAdamW(const Scalars& s)
      : catch_up(s),
        b1(s, 3),
        b2(s, 5),
        over_c1(1 / s.rule[7]),
        over_c2(1 / s.rule[8]),
        rate(s.rule[9]),
        weight_decay(s.rule[10]) {}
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
