#include "rows.h"

#include <algorithm>
#include <vector>

#include "half.h"
#include "instruction_set.h"
#include "rules.h"

namespace jaxsparse {
namespace {

constexpr int64_t kCacheLine = 64;

bool IsHalf(const Matrix& matrix) { return SizeOf(matrix.type) == 2; }

template <class Format, class T>
void Widen(const uint16_t* __restrict from, T* __restrict to, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] = Format::Widen(from[i]);
}

template <class Format, class T>
void Narrow(const T* __restrict from, uint16_t* __restrict to, int64_t size,
            const RowNoise* noise) {
  if (noise) {
    const RowNoise bits = *noise;
    for (int64_t i = 0; i < size; ++i) to[i] = Format::Stochastic(from[i], bits(i));
  } else {
    for (int64_t i = 0; i < size; ++i) to[i] = Format::Nearest(from[i]);
  }
}

// The row itself, or for a half-precision matrix its copy in `buffer`.
template <class T>
T* Open(const Matrix& matrix, int64_t row, int64_t size, T* buffer) {
  if (!IsHalf(matrix)) return reinterpret_cast<T*>(matrix.Row(row));
  const auto* stored = reinterpret_cast<const uint16_t*>(matrix.Row(row));
  matrix.type == Type::kBF16 ? Widen<BFloat16>(stored, buffer, size)
                             : Widen<Float16>(stored, buffer, size);
  return buffer;
}

// Writes back what Open returned.
template <class T>
void Close(const Matrix& matrix, int64_t row, int64_t size, const T* opened,
           const RowNoise* noise = nullptr) {
  if (!IsHalf(matrix)) return;
  auto* stored = reinterpret_cast<uint16_t*>(matrix.Row(row));
  matrix.type == Type::kBF16 ? Narrow<BFloat16>(opened, stored, size, noise)
                             : Narrow<Float16>(opened, stored, size, noise);
}

template <class T>
void Add(T* __restrict to, const T* __restrict from, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] += from[i];
}

template <class T>
void AddScaled(T* __restrict to, T factor, const T* __restrict from, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] += factor * from[i];
}

void Prefetch(const Matrix& matrix, int64_t row) {
  const auto first = reinterpret_cast<uintptr_t>(matrix.Row(row));
  for (uintptr_t line = first & -kCacheLine; line < first + matrix.row_bytes; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
  }
}

// A rule behind a pointer, so that the loop below is compiled once and not once for each rule.
template <class T>
struct BoundRule {
  const void* rule;
  void (*apply)(const void* rule, const Row<T>& row);
  bool rowwise;

  void operator()(const Row<T>& row) const { apply(rule, row); }
};

template <class T>
class RowStepper {
 public:
  RowStepper(const Chunk& chunk, BoundRule<T> rule, T* scratch)
      : job_(*chunk.job),
        groups_(chunk.groups),
        rule_(rule),
        width_(job_.grad.width),
        ahead_(std::clamp<int64_t>(1536 / job_.grad.row_bytes, 1, 16)),
        scratch_(scratch) {}

  static constexpr int kBuffers = 5;

  void Run(int64_t first_slot, int64_t begin, int64_t end) {
    entries_end_ = groups_.starts ? groups_.starts[end] : 0;
    for (int64_t i = begin; i < std::min(begin + ahead_, end); ++i) PrefetchRow(groups_.rows[i]);
    for (int64_t i = begin; i < end; ++i) {
      if (i + ahead_ < end) PrefetchRow(groups_.rows[i + ahead_]);
      Step(groups_.rows[i], first_slot + i, Gradient(i));
    }
  }

 private:
  enum Buffer { kSum, kEntry, kParam, kFirst, kUpdate };

  T* Scratch(Buffer buffer) const { return scratch_ + buffer * width_; }

  void PrefetchRow(int64_t row) const {
    if (job_.param.data) Prefetch(job_.param, row);
    for (const Matrix& state : job_.state) {
      if (state.data) Prefetch(state, row);
    }
  }

  const T* Entry(int64_t at, Buffer buffer) const {
    if (at + 2 * ahead_ < entries_end_) Prefetch(job_.grad, groups_.order[at + 2 * ahead_]);
    return Open(job_.grad, groups_.order[at], width_, Scratch(buffer));
  }

  const T* Gradient(int64_t group) const {
    if (!groups_.starts) return Open(job_.grad, group, width_, Scratch(kSum));
    const int64_t begin = groups_.starts[group], end = groups_.starts[group + 1];
    const T* first = Entry(begin, kSum);
    if (end - begin == 1) return first;
    T* sum = InSumBuffer(first);
    for (int64_t at = begin + 1; at < end; ++at) Add(sum, Entry(at, kEntry), width_);
    return sum;
  }

  T* InSumBuffer(const T* grad) const {
    T* sum = Scratch(kSum);
    if (grad != sum) {
      for (int64_t i = 0; i < width_; ++i) sum[i] = grad[i];
    }
    return sum;
  }

  const T* Adjusted(const T* grad, const T* param) const {
    T* sum = InSumBuffer(grad);
    if (job_.Has(kNegate)) std::transform(sum, sum + width_, sum, [](T g) { return -g; });
    if (job_.Has(kL2)) AddScaled<T>(sum, job_.scalars.l2, param, width_);
    return sum;
  }

  void Step(int64_t row, int64_t slot, const T* grad) const {
    T* param = job_.param.data ? Open(job_.param, row, width_, Scratch(kParam)) : nullptr;
    if (job_.Has(kNegate | kL2)) grad = Adjusted(grad, param);
    T* update = job_.update.data ? reinterpret_cast<T*>(job_.update.Row(slot)) : Scratch(kUpdate);
    ApplyRule(row, grad, param, update);
    if (job_.Has(kDecay))
      AddScaled<T>(update, job_.scalars.scale * job_.scalars.decay, param, width_);
    if (job_.Has(kAddToParam | kAssignParam)) WriteParam(row, param, update);
  }

  void ApplyRule(int64_t row, const T* grad, const T* param, T* update) const {
    const auto& [first, second, count] = job_.state;
    T* opened = Open(first, row, first.width, Scratch(kFirst));
    Row<T> r{rule_.rowwise ? job_.last_axis : width_,
             grad,
             param,
             opened,
             reinterpret_cast<T*>(second.Row(row)),
             reinterpret_cast<int32_t*>(count.Row(row)),
             update};
    rule_(r);
    for (int64_t done = r.size; rule_.rowwise && done < width_; done += r.size) {
      r.grad += r.size, r.update += r.size;
      r.first += first.width == width_ ? r.size : 1;
      if (r.second) r.second += second.width == width_ ? r.size : 1;
      if (r.count) ++r.count;
      rule_(r);
    }
    Close(first, row, first.width, opened);
  }

  void WriteParam(int64_t row, T* param, const T* update) const {
    if (job_.Has(kAddToParam)) {
      Add(param, update, width_);
    } else {
      std::copy_n(update, width_, param);
    }
    if (!IsHalf(job_.param)) return;
    const RowNoise noise(job_.seed, row);
    Close(job_.param, row, width_, param, job_.Has(kStochastic) ? &noise : nullptr);
  }

  const Job job_;  // A copy, which the compiler knows that no store to a row can change.
  const Groups groups_;
  const BoundRule<T> rule_;
  const int64_t width_, ahead_;
  T* const scratch_;
  int64_t entries_end_ = 0;
};

template <class T>
T* AlignedScratch(int64_t size) {
  thread_local std::vector<T> buffer;
  buffer.resize(std::max<int64_t>(buffer.size(), size + kCacheLine));
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % kCacheLine / sizeof(T);
}

template <class T>
void StepRows(const Chunk& chunk, BoundRule<T> rule, T* scratch) {
  RowStepper<T>(chunk, rule, scratch).Run(chunk.first_slot, chunk.begin, chunk.end);
}

template <class T, class Rule>
void Apply(const void* rule, const Row<T>& row) {
  const Rule own = *static_cast<const Rule*>(rule);
  own(row);
}

template <class T, class Rule>
void StepWithRule(const Chunk& chunk) {
  const Rule rule(chunk.job->scalars);
  T* scratch = AlignedScratch<T>(RowStepper<T>::kBuffers * chunk.job->grad.width);
  Vectorized<StepRows<T>>()(chunk, {&rule, Vectorized<Apply<T, Rule>>(), Rule::kRowwise}, scratch);
}

template <class T>
void StepWithArithmetic(const Chunk& chunk) {
  switch (chunk.job->rule) {
    case RuleId::kIdentity:
      return StepWithRule<T, Identity<T>>(chunk);
    case RuleId::kMomentum:
      return StepWithRule<T, Momentum<T, false>>(chunk);
    case RuleId::kNesterovMomentum:
      return StepWithRule<T, Momentum<T, true>>(chunk);
    case RuleId::kAdam:
      return StepWithRule<T, Adam<T, false>>(chunk);
    case RuleId::kNesterovAdam:
      return StepWithRule<T, Adam<T, true>>(chunk);
    case RuleId::kPerRowAdam:
      return StepWithRule<T, PerRowAdam<T, false>>(chunk);
    case RuleId::kPerRowNesterovAdam:
      return StepWithRule<T, PerRowAdam<T, true>>(chunk);
    case RuleId::kAdagrad:
      return StepWithRule<T, Adagrad<T, true>>(chunk);
    case RuleId::kAdagradEpsOutside:
      return StepWithRule<T, Adagrad<T, false>>(chunk);
    case RuleId::kRowwiseAdagrad:
      return StepWithRule<T, RowwiseAdagrad<T>>(chunk);
    case RuleId::kPartialRowwiseAdam:
      return StepWithRule<T, PartialRowwiseAdam<T>>(chunk);
    case RuleId::kFtrl:
      return StepWithRule<T, Ftrl<T>>(chunk);
  }
}

}  // namespace

void StepChunk(const Chunk& chunk) {
  chunk.job->arithmetic == Type::kF64 ? StepWithArithmetic<double>(chunk)
                                      : StepWithArithmetic<float>(chunk);
}

}  // namespace jaxsparse
