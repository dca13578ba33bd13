// Implements the loop over touched rows: sum the gradient, apply the rule and write the output.
#include "step/row_loop.h"

#include <algorithm>

#include "base/instruction_set.h"
#include "base/loops.h"
#include "base/sum.h"
#include "step/rule_pass.h"

namespace jaxsparse {
namespace {

constexpr int64_t kBlockBytes = 8192;  // Small enough for a block to stay in the L1 cache.
constexpr int kBuffers = 4;            // The block-sized buffers in a Stepper's scratch memory.

int64_t RowBytes(const Job& job) { return job.grad.values.width * SizeOf(job.compute_dtype); }

int64_t BlockRows(const Job& job) { return std::max<int64_t>(kBlockBytes / RowBytes(job), 1); }

// Steps the rows of one chunk, in the compute dtype T. Each block of rows goes through a few tight
// loops in turn. A single loop with every option in it would be too long for the processor to
// overlap the TLB misses of successive rows.
template <class T, int64_t kWidth>
class Stepper {
 public:
  Stepper(const Chunk& chunk, T* scratch)
      : chunk_(chunk),
        job_(*chunk.job),
        rule_(job_.kernel->PassFor<T>(job_)),
        sum_(job_.grad.Factored() ? SumPassOf<T>(job_.grad.values) : nullptr),
        ahead_(RowsAhead(job_.grad.values)),
        sums_(scratch),
        params_(sums_ + BlockRows(job_) * Width()),
        firsts_(params_ + BlockRows(job_) * Width()),
        spare_row_(firsts_ + BlockRows(job_) * Width()) {}

  void Run() const {
    PrefetchFirstRows();
    const Groups& groups = chunk_.groups;
    const int64_t most = BlockRows(job_);
    for (int64_t begin = chunk_.begin; begin < chunk_.end; begin += most) {
      const int64_t left = chunk_.end - begin;
      Step({groups.rows + begin, groups.runs.Slice(begin, std::min(most, left)), ahead_, left},
           begin);
    }
  }

 private:
  int64_t Width() const { return WidthOf<kWidth>(job_.grad.values); }

  // Prefetches the start of the chunk, which no earlier iteration does.
  void PrefetchFirstRows() const {
    const Runs& runs = chunk_.groups.runs;
    for (int64_t i = 0; i < std::min(ahead_, chunk_.end - chunk_.begin); ++i) {
      if (runs.starts && job_.grad.values.data && !sum_) {
        PrefetchRow(job_.grad.values, runs.order[runs.starts[chunk_.begin] + i]);
      }
      const int32_t row = chunk_.groups.rows[chunk_.begin + i];
      for (const Matrix& table : job_.state) PrefetchRow(table, row);
      PrefetchRow(job_.param, row);
    }
  }

  // Steps one block, whose first row is group number `begin`.
  void Step(const Block& block, int64_t begin) const {
    const int64_t size = block.runs.size * Width();
    const Matrix &grad = job_.grad.values, &first = job_.state[0];
    const Output output = job_.output;
    T* result =
        job_.result.data ? RowOf(job_.result, chunk_.first_result_row + begin, Full<T>{}) : nullptr;
    const bool keeps_update = output == Output::kUpdate || output == Output::kCleared;
    T* update = keeps_update ? result : sums_;
    const bool adjusts = job_.Has(kNegate | kL2);
    // Where no pass has to see the gradient before the rule, the rule's pass does the summing.
    const bool rule_sums = block.runs.starts && grad.data && !grad.IsHalf() && !adjusts && !sum_;
    T* const sums = adjusts || job_.kernel->is_identity ? update : sums_;
    const T* values = rule_sums ? nullptr : Gradient(block, begin, sums);
    if (job_.Has(kL2 | kDecay) || job_.kernel->reads_param)
      Read<kWidth>(job_.param, block, params_);
    if (adjusts) values = Adjust(values, update, size);
    // The rule's pass is skipped only if it would merely copy `values`.
    if (rule_sums || !job_.kernel->is_identity || job_.scalars.scale != 1 || job_.Has(kDecay) ||
        (keeps_update && values != update)) {
      if (first.IsHalf()) Read<kAnyWidth>(first, block, firsts_);
      const Matrix written = output == Output::kAdd && !sum_ ? job_.param : Matrix();
      rule_(job_, block,
            {values, params_, first.IsHalf() ? firsts_ : nullptr, update, spare_row_, written});
      if (first.IsHalf()) Write<kAnyWidth, /*kAdd=*/false>(first, block, firsts_);
      values = update;
    }
    if (job_.Has(kDecay)) AddParams(job_.scalars.scale * job_.scalars.decay, update, size);
    if (output == Output::kSquaredNorms) WriteSquaredNorms(block, values, result);
    if (output == Output::kAdd) AddToParam(block, values);
  }

  // Returns the block's summed gradient in the compute dtype. That is the job's own values if they
  // need no summing or widening, and otherwise `sums`, which this fills.
  const T* Gradient(const Block block, int64_t begin, T* sums) const {
    const Matrix grad = job_.grad.values;
    if (!grad.data) return sums;  // The rule reads no gradient.
    if (sum_) return sum_(grad, block.runs, UpcomingRows(block), sums, Width()), sums;
    if (!block.runs.starts && !grad.IsHalf()) return RowOf(grad, begin, Full<T>{});
    const int64_t width = Width(), size = block.runs.size;
    WithFormat<T>(grad, [&](auto format) {
      if (block.runs.starts) {
        for (int64_t i = 0; i < size; ++i) block.Sum<kWidth>(grad, i, format, sums + i * width);
      } else {
        const auto* from = RowOf(grad, begin, format);
        ForEach(size * width, [=](int64_t j) { sums[j] = T{0} + format.Widen(from[j]); });
      }
    });
    return sums;
  }

  // Returns the rows of the parameter and the state to prefetch while a factored gradient is
  // summed. Its values are few and in the cache, so the memory bus would otherwise be idle.
  Upcoming UpcomingRows(const Block& block) const {
    const int64_t lead = std::min<int64_t>(2 * block.ahead, block.readable);
    Upcoming upcoming{block.rows + lead, block.readable - lead};
    for (const Matrix* table : {&job_.param, &job_.state[0], &job_.state[1], &job_.state[2]}) {
      if (table->data) upcoming.tables[upcoming.count++] = table;
    }
    return upcoming;
  }

  void WriteSquaredNorms(const Block& block, const T* values, T* norms) const {
    for (int64_t i = 0; i < block.runs.size; ++i, values += Width()) {
      norms[i] = SumOf<T>(Width(), [=](int64_t j) { return values[j] * values[j]; });
    }
  }

  // Applies the flags kNegate and kL2 to `size` numbers of `grad`. Writes them to `out` and returns
  // it.
  const T* Adjust(const T* grad, T* out, int64_t size) const {
    const T sign = job_.Has(kNegate) ? -1 : 1;
    ForEach(size, [=](int64_t j) { out[j] = sign * grad[j]; });
    if (job_.Has(kL2)) AddParams(job_.scalars.l2, out, size);
    return out;
  }

  void AddParams(T factor, T* out, int64_t size) const {
    ForEach(size, [=, params = params_](int64_t j) { out[j] += factor * params[j]; });
  }

  // Calls f(element of `table`, matching element of `values`, column) for each element of the
  // block's rows, where f is for_row(row). `values` is contiguous, with a row for each of the
  // block's.
  template <int64_t kColumns, class Format, class Value, class ForRow>
  static void Visit(const Matrix table, const Block block, Format format, Value* values,
                    const ForRow& for_row) {
    const int64_t width = WidthOf<kColumns>(table);
    block.ForEachRow([=](int64_t i, int64_t row, int64_t later) {
      auto* stored = RowOf(table, row, format);
      Value* in_block = values + i * width;
      const auto f = for_row(row);
      ForEach(
          width, [=](int64_t j) { f(stored[j], in_block[j], j); },
          ScatteredRow<typename Format::Stored>{RowOf(table, later, format)},
          SequentialRow<T>{in_block});
    });
  }

  // Gathers the block's rows of `table` into `out`, in the compute dtype.
  template <int64_t kColumns>
  static void Read(const Matrix& table, const Block& block, T* out) {
    WithFormat<T>(table, [&](auto format) {
      const auto read = [=](auto stored, T& value, int64_t) { value = format.Widen(stored); };
      Visit<kColumns>(table, block, format, out, [=](int64_t) { return read; });
    });
  }

  // Stores `values` in the block's rows of `table`, or adds them if kAdd, and rounds to nearest.
  template <int64_t kColumns, bool kAdd>
  static void Write(const Matrix& table, const Block& block, const T* values) {
    WithFormat<T>(table, [&](auto format) {
      const auto write = [=](auto& stored, T value, int64_t) {
        stored = format.Nearest(kAdd ? format.Widen(stored) + value : value);
      };
      Visit<kColumns>(table, block, format, values, [=](int64_t) { return write; });
    });
  }

  // Adds `values` to the block's rows of the parameter, rounding stochastically if the job says so.
  void AddToParam(const Block& block, const T* values) const {
    const Matrix& table = job_.param;
    if (!job_.Has(kStochastic) || !table.IsHalf()) {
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
  const SumPass<T> sum_;  // Null unless the gradient is factored.
  const int64_t ahead_;
  // Scratch for the block: its gradient, its parameter rows, its first state array if that has to
  // be widened, and one row for the rule's pass.
  T *const sums_, *const params_, *const firsts_, *const spare_row_;
};

template <class T, int64_t kWidth>
void StepRows(const Chunk& chunk, T* scratch) {
  Stepper<T, kWidth>(chunk, scratch).Run();
}

template <class T>
void StepChunkAs(const Chunk& chunk, const Buffer& scratch) {
  WithWidth<T>(chunk.job->grad.values.width, [&](auto width) {
    Vectorized<StepRows<T, decltype(width)::value>>()(chunk, scratch.Data<T>());
  });
}

}  // namespace

int64_t ScratchBytes(const Job& job) { return kBuffers * BlockRows(job) * RowBytes(job); }

void StepChunk(const Chunk& chunk, const Buffer& scratch) {
  chunk.job->compute_dtype == Type::kF64 ? StepChunkAs<double>(chunk, scratch)
                                         : StepChunkAs<float>(chunk, scratch);
}

}  // namespace jaxsparse
