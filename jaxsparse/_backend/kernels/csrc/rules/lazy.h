// The kernels of the rules in _optim/, where their formulas and papers are. See rule.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "rules/rule.h"

namespace jaxsparse {

template <class T>
struct Identity : State<> {
  static constexpr const char* kName = "identity";
  T scale;

  explicit Identity(Hyper& h) : scale(h.Scale()) {}
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) { r.update[i] = scale * r.grad[i]; });
  }
};

template <class T, bool kNesterov>
struct Momentum : State<Holds::kNumberPerEntry> {
  static constexpr const char* kName = kNesterov ? "nesterov_momentum" : "momentum";
  T scale;
  EmaWeights<T> momentum;

  explicit Momentum(Hyper& h) : scale(h.Scale()), momentum(h, "momentum") {}
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) {
      const T g = r.grad[i], trace = r.first[i] = momentum.Blend(r.first[i], g);
      r.update[i] = scale * (kNesterov ? g + momentum.decay * trace : trace);
    });
  }
};

// Adam's arithmetic, given the bias corrections of this step, and the first one of the next.
template <class T, bool kNesterov>
struct AdamFormula {
  T scale;
  EmaWeights<T> b1, b2;
  T eps, eps_root;

  explicit AdamFormula(Hyper& h)
      : scale(h.Scale()),
        b1(h, "b1"),
        b2(h, "b2"),
        eps(h.Next("eps")),
        eps_root(h.Next("eps_root")) {}
  void operator()(const Row<T>& r, int64_t i, T over_c1, T over_c2, T over_next_c1) const {
    const T g = r.grad[i];
    const T mu = r.first[i] = b1.Blend(r.first[i], g);
    const T nu = r.second[i] = b2.Blend(r.second[i], g * g);
    const T mu_hat = kNesterov ? b1.Blend(mu * over_next_c1, g * over_c1) : mu * over_c1;
    r.update[i] = scale * (mu_hat / (std::sqrt(nu * over_c2 + eps_root) + eps));
  }
};

template <class T, bool kNesterov>
struct Adam : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry> {
  static constexpr const char* kName = kNesterov ? "nesterov_adam" : "adam";
  AdamFormula<T, kNesterov> adam;
  T over[3];

  explicit Adam(Hyper& h) : adam(h) {
    for (T& inverse : over) inverse = 1 / static_cast<T>(h.Next("corrections"));
  }
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) { adam(r, i, over[0], over[1], over[2]); });
  }
};

template <class T, bool kNesterov>
struct PerRowAdam : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kCountPerRow> {
  static constexpr const char* kName = kNesterov ? "per_row_nesterov_adam" : "per_row_adam";
  AdamFormula<T, kNesterov> adam;

  explicit PerRowAdam(Hyper& h) : adam(h) {}
  void operator()(Row<T> r) const {
    int32_t& touches = *static_cast<int32_t*>(r.third);
    touches += touches < std::numeric_limits<int32_t>::max();
    const T count = static_cast<T>(touches), power = std::pow(adam.b1.decay, count);
    const T over_c1 = 1 / (1 - power), over_c2 = 1 / (1 - std::pow(adam.b2.decay, count));
    const T over_next_c1 = 1 / (1 - power * adam.b1.decay);
    ForEachEntry(r, [&](int64_t i) { adam(r, i, over_c1, over_c2, over_next_c1); });
  }
};

template <class T, bool kEpsInSqrt>
struct Adagrad : State<Holds::kNumberPerEntry> {
  static constexpr const char* kName = kEpsInSqrt ? "adagrad" : "adagrad_eps_outside";
  T scale, eps;

  explicit Adagrad(Hyper& h) : scale(h.Scale()), eps(h.Next("eps")) {}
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
struct RowwiseAdagrad : State<Holds::kNumberPerRow> {
  static constexpr const char* kName = "rowwise_adagrad";
  T scale, eps;

  explicit RowwiseAdagrad(Hyper& h) : scale(h.Scale()), eps(h.Next("eps")) {}
  void operator()(Row<T> r) const {
    const T root = std::sqrt(*r.first += MeanSquare(r.grad, r.size)) + eps;
    const T factor = root == 0 ? 0 : scale / root;
    ForEachEntry(r, [&](int64_t i) { r.update[i] = factor * r.grad[i]; });
  }
};

template <class T>
struct PartialRowwiseAdam : State<Holds::kNumberPerEntry, Holds::kNumberPerRow> {
  static constexpr const char* kName = "partial_rowwise_adam";
  T scale;
  EmaWeights<T> b1, b2;
  T eps, c1, c2;

  explicit PartialRowwiseAdam(Hyper& h)
      : scale(h.Scale()),
        b1(h, "b1"),
        b2(h, "b2"),
        eps(h.Next("eps")),
        c1(h.Next("corrections")),
        c2(h.Next("corrections")) {}
  void operator()(Row<T> r) const {
    const T nu = *r.second = b2.Blend(*r.second, MeanSquare(r.grad, r.size));
    const T factor = scale / (c1 * (std::sqrt(nu / c2) + eps));
    ForEachEntry(r, [&](int64_t i) {
      r.update[i] = factor * (r.first[i] = b1.Blend(r.first[i], r.grad[i]));
    });
  }
};

template <class T>
struct Ftrl : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry> {
  static constexpr const char* kName = "ftrl";
  static constexpr bool kReadsParam = true;
  T rate, l1, l2, beta;

  explicit Ftrl(Hyper& h)
      : rate(h.Next("rate")), l1(h.Next("l1")), l2(h.Next("l2")), beta(h.Next("beta")) {}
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

}  // namespace jaxsparse
