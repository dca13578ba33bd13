#include "rows.h"

#include <algorithm>
#include <vector>

#include "half.h"
#include "instruction_set.h"
#include "loops.h"
#include "rule_pass.h"

namespace jaxsparse {
namespace {

constexpr int64_t kBlockBytes = 8192;
constexpr int64_t kMaxRowsAhead = 24;
constexpr int kBuffers = 4;  // Of a block each, in a Stepper's scratch memory.

template <class T, class F>
void WithFormat(const Matrix& matrix, const F& f) {
  if (matrix.type == Type::kBF16) return f(BFloat16{});
  if (matrix.type == Type::kF16) return f(Float16{});
  f(Full<T>{});
}

bool IsHalf(const Matrix& matrix) { return SizeOf(matrix.type) == 2; }

template <class T>
int64_t BlockRows(const Job& job) {
  return std::max<int64_t>(kBlockBytes / (job.grad.width * sizeof(T)), 1);
}

// Takes each block through a few tight loops. A single loop with every option in it would be too
// long for the processor to overlap the page walks of successive rows.
template <class T, int64_t kWidth>
class Stepper {
 public:
  Stepper(const Chunk& chunk, RulePass<T> rule, T* scratch)
      : chunk_(chunk),
        job_(*chunk.job),
        rule_(rule),
        ahead_(std::clamp<int64_t>(kBytesAhead / job_.grad.row_bytes, 1, kMaxRowsAhead)),
        sums_(scratch),
        params_(sums_ + BlockRows<T>(job_) * Width()),
        firsts_(params_ + BlockRows<T>(job_) * Width()),
        spare_row_(firsts_ + BlockRows<T>(job_) * Width()) {}

  void Run() const {
    PrefetchFirstRows();
    const Groups& groups = chunk_.groups;
    const int64_t most = BlockRows<T>(job_);
    for (int64_t begin = chunk_.begin; begin < chunk_.end; begin += most) {
      const int64_t left = chunk_.end - begin;
      const uint32_t* starts = groups.starts ? groups.starts + begin : nullptr;
      Step({groups.rows + begin, starts, groups.order, std::min(most, left), ahead_, left}, begin);
    }
  }

 private:
  int64_t Width() const { return WidthOf<kWidth>(job_.grad); }

  void PrefetchFirstRows() const {
    const Groups& groups = chunk_.groups;
    const auto ask = [](const Matrix& table, int64_t row) {
      for (int64_t byte = 0; byte < std::min(table.row_bytes, kBytesAhead); byte += kCacheLine) {
        Prefetch(table.Row(row), byte);
      }
    };
    for (int64_t i = 0; i < std::min(ahead_, chunk_.end - chunk_.begin); ++i) {
      if (groups.starts && job_.grad.data) {
        ask(job_.grad, groups.order[groups.starts[chunk_.begin] + i]);
      }
      for (const Matrix& table : job_.state) ask(table, groups.rows[chunk_.begin + i]);
      ask(job_.param, groups.rows[chunk_.begin + i]);
    }
  }

  void Step(const Block& block, int64_t begin) const {
    const int64_t size = block.size * Width();
    const Matrix &grad = job_.grad, &first = job_.state[0];
    T* update = job_.update.data ? RowOf(job_.update, chunk_.first_slot + begin, Full<T>{}) : sums_;
    const bool adjusts = job_.Has(kNegate | kL2);
    const bool rule_sums = block.starts && grad.data && !IsHalf(grad) && !adjusts;
    const T* values = rule_sums ? nullptr : Gradient(block, begin, update);
    if (job_.Has(kL2 | kDecay | kRuleReadsParam)) Read<kWidth>(job_.param, block, params_);
    if (adjusts) values = Adjust(values, update, size);
    if (rule_sums || job_.rule != RuleId::kIdentity || job_.scalars.scale != 1 ||
        job_.Has(kDecay) || (job_.update.data && values != update)) {
      if (IsHalf(first)) Read<kAnyWidth>(first, block, firsts_);
      rule_(job_, block, {values, params_, IsHalf(first) ? firsts_ : nullptr, update, spare_row_});
      if (IsHalf(first)) Write<kAnyWidth, /*kAdd=*/false>(first, block, firsts_);
      values = update;
    }
    if (job_.Has(kDecay)) AddParams(job_.scalars.scale * job_.scalars.decay, update, size);
    if (job_.Has(kAssignParam)) Write<kWidth, /*kAdd=*/false>(job_.param, block, values);
    if (job_.Has(kAddToParam)) AddToParam(block, values);
  }

  // The block's summed gradient: where it lies already, or else in `sums`.
  const T* Gradient(const Block block, int64_t begin, T* sums) const {
    const Matrix grad = job_.grad;
    if (!grad.data) return sums;  // Only for a rule that reads none.
    if (!block.starts && !IsHalf(grad)) return RowOf(grad, begin, Full<T>{});
    const int64_t width = Width();
    WithFormat<T>(grad, [&](auto format) {
      if (block.starts) {
        for (int64_t i = 0; i < block.size; ++i) {
          block.Sum<kWidth>(grad, i, format, sums + i * width);
        }
      } else {
        const auto* from = RowOf(grad, begin, format);
        ForEach(block.size * width, [=](int64_t j) { sums[j] = T{0} + format.Widen(from[j]); });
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

  // Calls f(entry of the table, its value in the block, its column) with f = for_row(row).
  template <int64_t kColumns, class Format, class Value, class ForRow>
  static void Visit(const Matrix table, const Block block, Format format, Value* values,
                    const ForRow& for_row) {
    const int64_t width = WidthOf<kColumns>(table);
    block.ForEachRow([=](int64_t i, int64_t row, int64_t later) {
      auto* stored = RowOf(table, row, format);
      Value* own = values + i * width;
      const auto f = for_row(row);
      ForEach(
          width, [=](int64_t j) { f(stored[j], own[j], j); },
          Later<typename Format::Stored>{RowOf(table, later, format)}, Stream<T>{own});
    });
  }

  template <int64_t kColumns>
  static void Read(const Matrix& table, const Block& block, T* out) {
    WithFormat<T>(table, [&](auto format) {
      const auto read = [=](auto stored, T& value, int64_t) { value = format.Widen(stored); };
      Visit<kColumns>(table, block, format, out, [=](int64_t) { return read; });
    });
  }

  template <int64_t kColumns, bool kAdd>
  static void Write(const Matrix& table, const Block& block, const T* values) {
    WithFormat<T>(table, [&](auto format) {
      const auto write = [=](auto& stored, T value, int64_t) {
        stored = format.Nearest(kAdd ? format.Widen(stored) + value : value);
      };
      Visit<kColumns>(table, block, format, values, [=](int64_t) { return write; });
    });
  }

  void AddToParam(const Block& block, const T* values) const {
    const Matrix& table = job_.param;
    if (!job_.Has(kStochastic) || !IsHalf(table)) {
      return Write<kWidth, /*kAdd=*/true>(table, block, values);
    }
    const auto add = [&](auto format) {
      Visit<kWidth>(table, block, format, values, [=, seed = job_.seed](int64_t row) {
        return [=, noise = RowNoise(seed, row)](uint16_t& stored, T value, int64_t column) {
          stored = format.Stochastic(format.Widen(stored) + value, noise(column));
        };
      });
    };
    table.type == Type::kBF16 ? add(BFloat16{}) : add(Float16{});
  }

  const Chunk& chunk_;
  const Job& job_;
  const RulePass<T> rule_;
  const int64_t ahead_;
  T *const sums_, *const params_, *const firsts_, *const spare_row_;
};

template <class T>
T* AlignedScratch(int64_t size) {
  thread_local std::vector<T> buffer;
  buffer.resize(std::max<int64_t>(buffer.size(), size + kCacheLine));
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % kCacheLine / sizeof(T);
}

template <class T, int64_t kWidth>
void StepRows(const Chunk& chunk, RulePass<T> rule, T* scratch) {
  Stepper<T, kWidth>(chunk, rule, scratch).Run();
}

template <class T>
void StepWithArithmetic(const Chunk& chunk) {
  const Job& job = *chunk.job;
  T* scratch = AlignedScratch<T>(kBuffers * BlockRows<T>(job) * job.grad.width);
  WithWidth<T>(job.grad.width, [&](auto width) {
    Vectorized<StepRows<T, decltype(width)::value>>()(chunk, RulePassOf<T>(job), scratch);
  });
}

}  // namespace

void StepChunk(const Chunk& chunk) {
  chunk.job->arithmetic == Type::kF64 ? StepWithArithmetic<double>(chunk)
                                      : StepWithArithmetic<float>(chunk);
}

}  // namespace jaxsparse
