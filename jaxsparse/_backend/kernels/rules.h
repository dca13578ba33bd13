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
  int32_t* count;
  T* update;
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
  constexpr int kLanes = 8;
  T lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += x[i + lane] * x[i + lane];
  }
  T sum = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
          ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
  for (; i < size; ++i) sum += x[i] * x[i];
  return sum / static_cast<T>(size);
}

struct Entrywise {
  static constexpr bool kRowwise = false;
};

// The rule is called once for each run of the table's last axis.
struct Rowwise {
  static constexpr bool kRowwise = true;
};

template <class T>
struct Identity : Entrywise {
  T scale;

  explicit Identity(const Scalars& s) : scale(s.scale) {}
  void operator()(Row<T> r) const {
    ForEach(r.size, [&](int64_t i) { r.update[i] = scale * r.grad[i]; });
  }
};

template <class T, bool kNesterov>
struct Momentum : Entrywise {
  T scale;
  Decay<T> decay;

  explicit Momentum(const Scalars& s) : scale(s.scale), decay(s, 0) {}
  void operator()(Row<T> r) const {
    ForEach(r.size, [&](int64_t i) {
      const T g = r.grad[i], trace = r.first[i] = decay.Blend(r.first[i], g);
      r.update[i] = scale * (kNesterov ? g + decay.keep * trace : trace);
    });
  }
};

template <class T, bool kNesterov>
struct Adam : Entrywise {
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
    ForEach(r.size, [&](int64_t i) {
      const T g = r.grad[i];
      const T mu = r.first[i] = b1.Blend(r.first[i], g);
      const T nu = r.second[i] = b2.Blend(r.second[i], g * g);
      const T mu_hat = kNesterov ? b1.Blend(mu * over_c1_next, g * over_c1) : mu * over_c1;
      r.update[i] = scale * (mu_hat / (std::sqrt(nu * over_c2 + eps_root) + eps));
    });
  }
};

template <class T, bool kNesterov>
struct PerRowAdam : Rowwise {
  Adam<T, kNesterov> adam;

  explicit PerRowAdam(const Scalars& s) : adam(s) {}
  void operator()(Row<T> r) const {
    *r.count += *r.count < std::numeric_limits<int32_t>::max();
    const T count = static_cast<T>(*r.count), power = std::pow(adam.b1.keep, count);
    Adam<T, kNesterov> own = adam;
    own.Correct(1 - power, 1 - std::pow(adam.b2.keep, count), 1 - power * adam.b1.keep);
    own(r);
  }
};

template <class T, bool kEpsInSqrt>
struct Adagrad : Entrywise {
  T scale, eps;

  explicit Adagrad(const Scalars& s) : scale(s.scale), eps(s.rule[0]) {}
  void operator()(Row<T> r) const {
    ForEach(r.size, [&](int64_t i) {
      const T g = r.grad[i], sum = r.first[i] += g * g;
      const T root = kEpsInSqrt ? std::sqrt(sum + eps) : std::sqrt(sum) + eps;
      const T inverse = 1 / root;
      r.update[i] = scale * (((kEpsInSqrt ? sum : root) > 0 ? inverse : 0) * g);
    });
  }
};

template <class T>
struct RowwiseAdagrad : Rowwise {
  T scale, eps;

  explicit RowwiseAdagrad(const Scalars& s) : scale(s.scale), eps(s.rule[0]) {}
  void operator()(Row<T> r) const {
    const T root = std::sqrt(*r.first += MeanSquare(r.grad, r.size)) + eps;
    const T factor = root == 0 ? 0 : scale / root;
    ForEach(r.size, [&](int64_t i) { r.update[i] = factor * r.grad[i]; });
  }
};

template <class T>
struct PartialRowwiseAdam : Rowwise {
  T scale;
  Decay<T> b1, b2;
  T eps, c1, c2;

  explicit PartialRowwiseAdam(const Scalars& s)
      : scale(s.scale), b1(s, 0), b2(s, 2), eps(s.rule[4]), c1(s.rule[5]), c2(s.rule[6]) {}
  void operator()(Row<T> r) const {
    const T nu = *r.second = b2.Blend(*r.second, MeanSquare(r.grad, r.size));
    const T factor = scale / (c1 * (std::sqrt(nu / c2) + eps));
    ForEach(r.size, [&](int64_t i) {
      r.update[i] = factor * (r.first[i] = b1.Blend(r.first[i], r.grad[i]));
    });
  }
};

template <class T>
struct Ftrl : Entrywise {
  T rate, l1, l2, beta;

  explicit Ftrl(const Scalars& s)
      : rate(s.rule[0]), l1(s.rule[1]), l2(s.rule[2]), beta(s.rule[3]) {}
  void operator()(Row<T> r) const {
    if (rate == 0) return static_cast<void>(std::fill_n(r.update, r.size, T{0}));
    ForEach(r.size, [&](int64_t i) {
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

}  // namespace jaxsparse
