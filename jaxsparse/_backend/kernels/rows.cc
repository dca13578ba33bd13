#include "rows.h"

#include <algorithm>
#include <vector>

#include "half.h"
#include "instruction_set.h"
#include "loops.h"
#include "rules.h"

namespace jaxsparse {
namespace {

constexpr int64_t kBlockBytes = 8192;
constexpr int64_t kBytesAhead = 1536;
constexpr int64_t kMaxRowsAhead = 16;

// The format of a matrix that is stored in the type of the arithmetic.
template <class T>
struct Full {
  using Stored = T;
  static T Widen(T x) { return x; }
  static T Nearest(T x) { return x; }
};

template <class T, class F>
void WithFormat(const Matrix& matrix, const F& f) {
  if (matrix.type == Type::kBF16) return f(BFloat16{});
  if (matrix.type == Type::kF16) return f(Float16{});
  f(Full<T>{});
}

template <class Format>
typename Format::Stored* RowOf(const Matrix& matrix, int64_t row, Format) {
  return reinterpret_cast<typename Format::Stored*>(matrix.Row(row));
}

bool IsHalf(const Matrix& matrix) { return SizeOf(matrix.type) == 2; }

// What a rule works on. All but the tables of state are contiguous, a row for each of the block's.
template <class T>
struct Operands {
  const T *grad, *param;
  T* first;  // The first table's rows, if that is stored in half precision.
  T* update;
};

// A rule behind a pointer, so that the other passes are compiled once and not once for each rule.
template <class T>
using RulePass = void (*)(const Job&, const Block&, const Operands<T>&);

template <class T, class Rule>
void ApplyRule(const Job& job, const Block& block, const Operands<T>& operands) {
  const Rule rule(job.scalars);
  const Operands<T> o = operands;
  const Matrix first = job.state[0], second = job.state[1], third = job.state[2];
  const int64_t width = job.grad.width, size = Rule::kRowwise ? job.last_axis : width;
  const auto step = [&](int64_t i, int64_t row) {
    Row<T> r{size,
             o.grad + i * width,
             o.param + i * width,
             o.first ? o.first + i * first.width : RowOf(first, row, Full<T>{}),
             RowOf(second, row, Full<T>{}),
             third.Row(row),
             o.update + i * width};
    rule(r);
    for (int64_t done = size; Rule::kRowwise && done < width; done += size) {
      r.grad += size, r.param += size, r.update += size;
      r.first += first.width == width ? size : 1;
      if (r.second) r.second += second.width == width ? size : 1;
      r.third = static_cast<char*>(r.third) + third.row_bytes / (width / size);
      rule(r);
    }
  };
  Rule::kRowwise ? block.ForEachRow(step, first, second, third)
                 : block.ForEachRow(step, first, second);
}

// Takes each block through a few tight loops. A single loop that did everything would be too long
// for the processor to overlap the page walks of successive rows, which are most of the cost.
template <class T>
class Stepper {
 public:
  static constexpr int kBuffers = 3;
  static int64_t BlockRows(const Job& job) {
    return std::max<int64_t>(kBlockBytes / (job.grad.width * sizeof(T)), 1);
  }

  Stepper(const Chunk& chunk, RulePass<T> rule, T* scratch)
      : chunk_(chunk),
        job_(*chunk.job),
        rule_(rule),
        width_(job_.grad.width),
        ahead_(std::clamp<int64_t>(kBytesAhead / job_.grad.row_bytes, 1, kMaxRowsAhead)),
        sums_(scratch),
        params_(sums_ + BlockRows(job_) * width_),
        firsts_(params_ + BlockRows(job_) * width_) {}

  void Run() const {
    PrefetchFirstRows();
    const int64_t most = BlockRows(job_);
    for (int64_t begin = chunk_.begin; begin < chunk_.end; begin += most) {
      const int64_t left = chunk_.end - begin;
      Step({chunk_.groups.rows + begin, std::min(most, left), ahead_, left}, begin);
    }
  }

 private:
  void PrefetchFirstRows() const {
    const Groups& groups = chunk_.groups;
    for (int64_t i = chunk_.begin; i < std::min(chunk_.begin + ahead_, chunk_.end); ++i) {
      if (groups.starts && job_.grad.data) Prefetch(job_.grad, groups.order[groups.starts[i]]);
      for (const Matrix& table : job_.state) Prefetch(table, groups.rows[i]);
      Prefetch(job_.param, groups.rows[i]);
    }
  }

  void Step(const Block& block, int64_t begin) const {
    const int64_t size = block.size * width_;
    const Matrix& first = job_.state[0];
    T* update = job_.update.data ? RowOf(job_.update, chunk_.first_slot + begin, Full<T>{}) : sums_;
    const T* values = Gradient(begin, begin + block.size, update);
    if (job_.Has(kL2 | kDecay | kRuleReadsParam)) Read(job_.param, block, params_);
    if (job_.Has(kNegate | kL2)) values = Adjust(values, update, size);
    if (job_.rule != RuleId::kIdentity || job_.scalars.scale != 1 || job_.Has(kDecay) ||
        (job_.update.data && values != update)) {
      if (IsHalf(first)) Read(first, block, firsts_);
      rule_(job_, block, {values, params_, IsHalf(first) ? firsts_ : nullptr, update});
      if (IsHalf(first)) Write</*kAdd=*/false>(first, block, firsts_);
      values = update;
    }
    if (job_.Has(kDecay)) AddParams(job_.scalars.scale * job_.scalars.decay, update, size);
    if (job_.Has(kAssignParam)) Write</*kAdd=*/false>(job_.param, block, values);
    if (job_.Has(kAddToParam)) AddToParam(block, values);
  }

  // The summed gradient of some groups: where it lies already, or else in `sums`.
  const T* Gradient(int64_t begin, int64_t end, T* sums) const {
    const Matrix grad = job_.grad;
    const uint32_t *starts = chunk_.groups.starts, *order = chunk_.groups.order;
    if (!grad.data) return sums;  // Only for a rule that reads none.
    if (!starts && !IsHalf(grad)) return RowOf(grad, begin, Full<T>{});
    const int64_t width = width_, ahead = ahead_;
    ForEach((end - begin) * width, [=](int64_t j) { sums[j] = 0; });
    WithFormat<T>(grad, [&](auto format) {
      const auto add = [=](T* sum, int64_t entry, int64_t size) {
        const auto* from = RowOf(grad, entry, format);
        ForEach(size, [=](int64_t j) { sum[j] += format.Widen(from[j]); });
      };
      if (!starts) return add(sums, begin, (end - begin) * width);
      const int64_t last = starts[end], readable = starts[chunk_.end];
      // One loop over entries, since a loop for each group would mispredict its end.
      for (int64_t at = starts[begin], group = begin; at < last; ++at) {
        if (at + ahead < readable) Prefetch(grad, order[at + ahead]);
        group += at == starts[group + 1];
        add(sums + (group - begin) * width, order[at], width);
      }
    });
    return sums;
  }

  const T* Adjust(const T* grad, T* out, int64_t size) const {
    const T sign = job_.Has(kNegate) ? -1 : 1;
    ForEach(size, [=](int64_t j) { out[j] = sign * grad[j]; });
    if (job_.Has(kL2)) AddParams(job_.scalars.l2, out, size);
    return out;
  }

  void AddParams(T factor, T* out, int64_t size) const {
    ForEach(size, [=, params = params_](int64_t j) { out[j] += factor * params[j]; });
  }

  static void Read(const Matrix table, const Block& block, T* out) {
    WithFormat<T>(table, [&](auto format) {
      const auto read = [=](int64_t i, int64_t row) {
        const auto* from = RowOf(table, row, format);
        T* to = out + i * table.width;
        ForEach(table.width, [=](int64_t j) { to[j] = format.Widen(from[j]); });
      };
      block.ForEachRow(read, table);
    });
  }

  // `rounding(row)` gives the function that turns a value and its column into what is stored.
  template <bool kAdd, class Format, class Rounding>
  static void Store(const Matrix table, const Block& block, const T* values, Format format,
                    const Rounding& rounding) {
    const auto store = [=](int64_t i, int64_t row) {
      auto* to = RowOf(table, row, format);
      const T* from = values + i * table.width;
      const auto round = rounding(row);
      ForEach(table.width,
              [=](int64_t j) { to[j] = round(kAdd ? format.Widen(to[j]) + from[j] : from[j], j); });
    };
    block.ForEachRow(store, table);
  }

  template <bool kAdd>
  static void Write(const Matrix& table, const Block& block, const T* values) {
    WithFormat<T>(table, [&](auto format) {
      const auto nearest = [=](int64_t) { return [=](T x, int64_t) { return format.Nearest(x); }; };
      Store<kAdd>(table, block, values, format, nearest);
    });
  }

  void AddToParam(const Block& block, const T* values) const {
    const Matrix& table = job_.param;
    if (!job_.Has(kStochastic) || !IsHalf(table)) return Write</*kAdd=*/true>(table, block, values);
    const auto add = [&](auto format) {
      Store</*kAdd=*/true>(table, block, values, format, [=, seed = job_.seed](int64_t row) {
        return [=, noise = RowNoise(seed, row)](T x, int64_t j) {
          return format.Stochastic(x, noise(j));
        };
      });
    };
    table.type == Type::kBF16 ? add(BFloat16{}) : add(Float16{});
  }

  const Chunk& chunk_;
  const Job& job_;
  const RulePass<T> rule_;
  const int64_t width_, ahead_;
  T *const sums_, *const params_, *const firsts_;
};

template <class T>
T* AlignedScratch(int64_t size) {
  thread_local std::vector<T> buffer;
  buffer.resize(std::max<int64_t>(buffer.size(), size + kCacheLine));
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % kCacheLine / sizeof(T);
}

template <class T>
void StepRows(const Chunk& chunk, RulePass<T> rule, T* scratch) {
  Stepper<T>(chunk, rule, scratch).Run();
}

template <class T, class Rule>
void StepWithRule(const Chunk& chunk) {
  const int64_t block_size = Stepper<T>::BlockRows(*chunk.job) * chunk.job->grad.width;
  T* scratch = AlignedScratch<T>(Stepper<T>::kBuffers * block_size);
  Vectorized<StepRows<T>>()(chunk, Vectorized<ApplyRule<T, Rule>>(), scratch);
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
    case RuleId::kCatchUp:
      return StepWithRule<T, CatchUp<T>>(chunk);
    case RuleId::kExactAdamW:
      return StepWithRule<T, ExactAdamW<T>>(chunk);
  }
}

}  // namespace

void StepChunk(const Chunk& chunk) {
  chunk.job->arithmetic == Type::kF64 ? StepWithArithmetic<double>(chunk)
                                      : StepWithArithmetic<float>(chunk);
}

}  // namespace jaxsparse
