// Defines the kernels of the lazy rules, which leave untouched rows and their state as they are.
// Each rule's file in _optim/ has its formula and its paper. rules/rule.h describes the interface.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "rules/rule.h"

namespace jaxsparse {

// Scales the gradient. This serves plain SGD, and jobs that only sum repeated ids.
template <class T>
struct Identity : State<> {
  static constexpr const char* kName = "identity";
  T scale;

  explicit Identity(Hyper& h) : scale(h.Scale()) {}
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) { r.update[i] = scale * r.grad[i]; });
  }
};

// Implements SGD with momentum. The state array is the trace.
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

// Holds the arithmetic that Adam and PerRowAdam share. The first two state arrays are mu and nu.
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
  // Steps column i of row `r`, given the reciprocals of this step's two bias corrections and of the
  // next step's first, which only Nesterov momentum reads.
  void operator()(const Row<T>& r, int64_t i, T inverse_c1, T inverse_c2, T inverse_next_c1) const {
    const T g = r.grad[i];
    const T mu = r.first[i] = b1.Blend(r.first[i], g);
    const T nu = r.second[i] = b2.Blend(r.second[i], g * g);
    const T mu_hat = kNesterov ? b1.Blend(mu * inverse_next_c1, g * inverse_c1) : mu * inverse_c1;
    r.update[i] = scale * (mu_hat / (std::sqrt(nu * inverse_c2 + eps_root) + eps));
  }
};

// Implements Adam with one step count for the whole table. The caller computes the bias
// corrections.
template <class T, bool kNesterov>
struct Adam : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry> {
  static constexpr const char* kName = kNesterov ? "nesterov_adam" : "adam";
  AdamFormula<T, kNesterov> adam;
  T inverse_corrections[3];

  explicit Adam(Hyper& h) : adam(h) {
    for (T& inverse : inverse_corrections) inverse = 1 / static_cast<T>(h.Next("corrections"));
  }
  void operator()(Row<T> r) const {
    ForEachEntry(r, [&](int64_t i) {
      adam(r, i, inverse_corrections[0], inverse_corrections[1], inverse_corrections[2]);
    });
  }
};

// Adds one to a row's count of updates, which saturates in place of overflowing, and returns it.
template <class T>
T CountUpdate(const Row<T>& r) {
  int32_t& count = *static_cast<int32_t*>(r.third);
  return static_cast<T>(count += count < std::numeric_limits<int32_t>::max());
}

// Implements Adam with bias corrections that follow each row's own count of updates.
template <class T, bool kNesterov>
struct PerRowAdam : State<Holds::kNumberPerEntry, Holds::kNumberPerEntry, Holds::kCountPerRow> {
  static constexpr const char* kName = kNesterov ? "per_row_nesterov_adam" : "per_row_adam";
  AdamFormula<T, kNesterov> adam;

  explicit PerRowAdam(Hyper& h) : adam(h) {}
  void operator()(Row<T> r) const {
    const T count = CountUpdate(r), power = std::pow(adam.b1.decay, count);
    const T inverse_c1 = 1 / (1 - power), inverse_c2 = 1 / (1 - std::pow(adam.b2.decay, count));
    const T inverse_next_c1 = 1 / (1 - power * adam.b1.decay);
    ForEachEntry(r, [&](int64_t i) { adam(r, i, inverse_c1, inverse_c2, inverse_next_c1); });
  }
};

// Implements Adagrad, with eps inside the square root as in optax, or outside it as in torch. The
// state array is the sum of squared gradients.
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

// Implements Adagrad with one accumulator for each row, which sums the row's mean squared gradient.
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

// Implements Adam with a first moment for each entry, and a second moment for each row.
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

// Implements Adam without momentum, with a second moment and a count of updates for each row.
template <class T>
struct RowwiseRmsprop : State<Holds::kNumberPerRow, Holds::kNothing, Holds::kCountPerRow> {
  static constexpr const char* kName = "rowwise_rmsprop";
  T scale;
  EmaWeights<T> average;
  T eps;

  explicit RowwiseRmsprop(Hyper& h) : scale(h.Scale()), average(h, "decay"), eps(h.Next("eps")) {}
  void operator()(Row<T> r) const {
    const T nu = *r.first = average.Blend(*r.first, MeanSquare(r.grad, r.size));
    const T correction = 1 - std::pow(average.decay, CountUpdate(r));
    const T factor = scale / (std::sqrt(nu / correction) + eps);
    ForEachEntry(r, [&](int64_t i) { r.update[i] = factor * r.grad[i]; });
  }
};

// Implements FTRL-Proximal. The state arrays are the linear term z and the sum of squared
// gradients. The rule computes the new weights directly, and its update is their difference from
// the old.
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
