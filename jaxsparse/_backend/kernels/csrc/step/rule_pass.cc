// Compiles the loop over a block's rows for each rule in rules/list.h, and builds the list of
// kernels.
#include "step/rule_pass.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/instruction_set.h"
#include "rules/list.h"

namespace jaxsparse {
namespace {

// Implements RulePass for one rule and width. Summing the gradient within this loop lets the rule's
// arithmetic overlap the prefetches of later entries.
template <class T, class Rule, int64_t kWidth>
void ApplyRule(const Job& job, const Block& rows, const Operands<T>& operands) {
  Hyper hyper(job.scalars);
  // The compiler knows that no store aliases these local copies, so it need not reload them.
  const Rule rule(hyper);
  const Block block = rows;
  const Operands<T> o = operands;
  constexpr bool kHasSecond = Rule::kSecond != Holds::kNothing;
  const Matrix grad = job.grad.values, first = job.state[0];
  const Matrix second = kHasSecond ? job.state[1] : Matrix(), third = job.state[1 + kHasSecond];
  const int64_t width = WidthOf<kWidth>(grad);
  const int64_t size = Rule::kRowwise && kWidth == kAnyWidth ? job.last_axis : width;

  const auto first_row = [&](int64_t i, int64_t row) {
    return o.first ? o.first + i * first.width : RowOf(first, row, Full<T>{});
  };
  block.ForEachRow([&](int64_t i, int64_t row, int64_t later) {
    if (IsPerRow(Rule::kFirst)) Prefetch(first.Row(later), 0);
    if (IsPerRow(Rule::kSecond)) Prefetch(second.Row(later), 0);
    if (Rule::kThird != Holds::kNothing) {
      Prefetch(third.Row(later), 0);
      Prefetch(third.Row(later), third.row_bytes - 1);
    }
    if (o.written.data) PrefetchRow<kSecondLevel>(o.written, later);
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
    // A row-wise rule runs once for each run of the last axis, and other rules once for the row.
    for (int64_t done = size; rule(r), done < width; done += size) {
      r.grad += size, r.param += size, r.update += size;
      r.first += Numbers(Rule::kFirst, size), r.later_first += Numbers(Rule::kFirst, size);
      r.second += Numbers(Rule::kSecond, size), r.later_second += Numbers(Rule::kSecond, size);
      r.third = static_cast<char*>(r.third) + third.row_bytes / (width / size);
    }
  });
}

// Implements PassChooser. A loop of fixed width can only call the rule on a whole row at once.
template <class T, class Rule>
RulePass<T> PassOf(const Job& job) {
  const bool one_run = !Rule::kRowwise || job.last_axis == job.grad.values.width;
  return WithWidth<T>(one_run ? job.grad.values.width : kAnyWidth, [](auto width) {
    return Vectorized<ApplyRule<T, Rule, decltype(width)::value>>();
  });
}

std::string Describe(Holds holds) {
  switch (holds) {
    case Holds::kNothing:
      break;
    case Holds::kNumberPerEntry:
      return " entry";
    case Holds::kNumberPerRow:
      return " row";
    case Holds::kCountPerRow:
      return " row:int32";
    case Holds::kRecordPerRow:
      return " row[" + std::to_string(kRecordWidth) + "]";
  }
  return "";
}

// Returns the text that describes what Rule reads, its state arrays and its hyperparameters.
// `signature_of` in kernels/abi.py writes the same text from the Python declaration.
template <class Rule>
std::string SignatureOf() {
  std::string text = "reads";
  text += std::string(Rule::kReadsGrad ? " grad" : "") + (Rule::kReadsParam ? " param" : "");
  text += "; state" + Describe(Rule::kFirst) + Describe(Rule::kSecond) + Describe(Rule::kThird);
  text += "; hyper";
  Scalars ones;
  ones.hyper.fill(1);
  Hyper recorder(ones, &text);
  [[maybe_unused]] const Rule rule(recorder);
  return text;
}

template <size_t kIndex>
Kernel KernelAt() {
  using Single = std::tuple_element_t<kIndex, RuleList<float>>;
  using Double = std::tuple_element_t<kIndex, RuleList<double>>;
  return {Single::kName,
          SignatureOf<Single>(),
          Single::kReadsParam,
          std::is_same_v<Single, Identity<float>>,
          {PassOf<float, Single>, PassOf<double, Double>}};
}

template <size_t... kIndices>
std::vector<Kernel> KernelsAt(std::index_sequence<kIndices...>) {
  return {KernelAt<kIndices>()...};
}

}  // namespace

const std::vector<Kernel>& Kernels() {
  // The list is never destroyed, since a step may still be running when the process exits.
  static const auto& kernels = *new std::vector<Kernel>(
      KernelsAt(std::make_index_sequence<std::tuple_size_v<RuleList<float>>>{}));
  return kernels;
}

}  // namespace jaxsparse
