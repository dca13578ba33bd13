#include "rule_pass.h"

#include <algorithm>

#include "instruction_set.h"
#include "rules.h"

namespace jaxsparse {
namespace {

// Summing within this loop lets the arithmetic run while later entries are on their way.
template <class T, class Rule, int64_t kWidth>
void ApplyRule(const Job& job, const Block& rows, const Operands<T>& operands) {
  // Copies, which the compiler knows that no store can change.
  const Rule rule(job.scalars);
  const Block block = rows;
  const Operands<T> o = operands;
  const Matrix grad = job.grad, first = job.state[0], second = job.state[1], third = job.state[2];
  const int64_t width = WidthOf<kWidth>(grad);
  const int64_t size = Rule::kRowwise && kWidth == kAnyWidth ? job.last_axis : width;

  const auto first_row = [&](int64_t i, int64_t row) {
    return o.first ? o.first + i * first.width : RowOf(first, row, Full<T>{});
  };
  block.ForEachRow([&](int64_t i, int64_t row, int64_t later) {
    if (Rule::kFirst == Per::kRow) Prefetch(first.Row(later), 0);
    if (Rule::kSecond == Per::kRow) Prefetch(second.Row(later), 0);
    if (Rule::kThird == Per::kRow) {
      Prefetch(third.Row(later), 0);
      Prefetch(third.Row(later), third.row_bytes - 1);
    }
    alignas(kCacheLine) T registers[std::max<int64_t>(kWidth, 1)];
    T* sum = kWidth == kAnyWidth ? o.spare_row : registers;
    if (!o.grad) block.Sum<kWidth>(grad, i, Full<T>{}, sum);
    if (o.grad && kWidth != kAnyWidth) {
      ForEach(width, [&](int64_t j) { sum[j] = o.grad[i * width + j]; });
    }
    Row<T> r{size,
             o.grad && kWidth == kAnyWidth ? o.grad + i * width : sum,
             o.param + i * width,
             first_row(i, row),
             RowOf(second, row, Full<T>{}),
             third.Row(row),
             o.update + i * width,
             first_row(i, later),
             RowOf(second, later, Full<T>{})};
    for (int64_t done = size; rule(r), done < width; done += size) {
      r.grad += size, r.param += size, r.update += size;
      r.first += Numbers(Rule::kFirst, size), r.later_first += Numbers(Rule::kFirst, size);
      r.second += Numbers(Rule::kSecond, size), r.later_second += Numbers(Rule::kSecond, size);
      r.third = static_cast<char*>(r.third) + third.row_bytes / (width / size);
    }
  });
}

template <class T, class Rule>
RulePass<T> PassOf(const Job& job) {
  const bool one_run = !Rule::kRowwise || job.last_axis == job.grad.width;
  return WithWidth<T>(one_run ? job.grad.width : kAnyWidth, [](auto width) {
    return Vectorized<ApplyRule<T, Rule, decltype(width)::value>>();
  });
}

}  // namespace

template <class T>
RulePass<T> RulePassOf(const Job& job) {
  switch (job.rule) {
    case RuleId::kIdentity:
      break;
    case RuleId::kMomentum:
      return PassOf<T, Momentum<T, false>>(job);
    case RuleId::kNesterovMomentum:
      return PassOf<T, Momentum<T, true>>(job);
    case RuleId::kAdam:
      return PassOf<T, Adam<T, false>>(job);
    case RuleId::kNesterovAdam:
      return PassOf<T, Adam<T, true>>(job);
    case RuleId::kPerRowAdam:
      return PassOf<T, PerRowAdam<T, false>>(job);
    case RuleId::kPerRowNesterovAdam:
      return PassOf<T, PerRowAdam<T, true>>(job);
    case RuleId::kAdagrad:
      return PassOf<T, Adagrad<T, true>>(job);
    case RuleId::kAdagradEpsOutside:
      return PassOf<T, Adagrad<T, false>>(job);
    case RuleId::kRowwiseAdagrad:
      return PassOf<T, RowwiseAdagrad<T>>(job);
    case RuleId::kPartialRowwiseAdam:
      return PassOf<T, PartialRowwiseAdam<T>>(job);
    case RuleId::kFtrl:
      return PassOf<T, Ftrl<T>>(job);
    case RuleId::kCatchUp:
      return PassOf<T, CatchUp<T>>(job);
    case RuleId::kExactAdamW:
      return PassOf<T, ExactAdamW<T>>(job);
  }
  return PassOf<T, Identity<T>>(job);
}

template RulePass<float> RulePassOf(const Job&);
template RulePass<double> RulePassOf(const Job&);

}  // namespace jaxsparse
