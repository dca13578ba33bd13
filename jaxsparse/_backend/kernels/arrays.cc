// The entry point for JAX arrays, and the library's housekeeping.

#include <algorithm>

#include "instruction_set.h"
#include "job.h"
#include "run.h"
#include "xla/ffi/api/ffi.h"

namespace jaxsparse {
namespace {

namespace ffi = xla::ffi;

Pool Borrow(ffi::ThreadPool& threads) {
  const auto start = [&threads](int64_t count, const Worker& worker) {
    for (int64_t number = 1; number < count; ++number) threads.Schedule([=] { worker(number); });
    worker(0);
  };
  return {std::max<int64_t>(threads.num_threads(), 1), start};
}

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F64:
      return Type::kF64;
    case ffi::BF16:
      return Type::kBF16;
    case ffi::F16:
      return Type::kF16;
    case ffi::S32:
      return Type::kI32;
    default:
      return Type::kF32;
  }
}

// An empty buffer stands for an absent operand.
Matrix MatrixOf(const ffi::AnyBuffer& buffer, int64_t rows) {
  if (buffer.element_count() == 0) return {};
  const int64_t width = buffer.element_count() / rows;
  return {buffer.untyped_data(), TypeOf(buffer.element_type()), width};
}

Scalars ScalarsOf(const ffi::AnyBuffer& buffer) {
  const size_t count = buffer.element_count();
  return buffer.element_type() == ffi::F64
             ? jaxsparse::ScalarsOf(buffer.typed_data<double>(), count)
             : jaxsparse::ScalarsOf(buffer.typed_data<float>(), count);
}

// `tables` are the parameter, if any, and then the state. Those that are written come last, and
// are aliased to the results after `rows` and `update`, so writing the operand writes the result.
ffi::Error StepArrays(ffi::ThreadPool threads, int32_t rule, int32_t flags, int64_t table_rows,
                      int64_t last_axis, bool has_param, ffi::AnyBuffer scalars,
                      ffi::AnyBuffer history, ffi::Buffer<ffi::U32> seed, ffi::Buffer<ffi::S32> ids,
                      ffi::AnyBuffer grad, ffi::RemainingArgs tables,
                      ffi::ResultBuffer<ffi::S32> rows, ffi::Result<ffi::AnyBuffer> update,
                      ffi::RemainingRets written) {
  Job job;
  job.rule = static_cast<RuleId>(rule), job.flags = flags;
  job.arithmetic = TypeOf(scalars.element_type());
  job.scalars = ScalarsOf(scalars);
  job.scalars.history_rows = history.dimensions()[0];
  job.scalars.history = MatrixOf(history, job.scalars.history_rows);
  job.seed = {seed.typed_data()[0], seed.typed_data()[1]};
  job.table_rows = table_rows, job.last_axis = last_axis;
  job.ids = ids.typed_data(), job.id_count = ids.element_count();
  job.slots = update->dimensions()[0];
  job.grad = MatrixOf(grad, job.id_count), job.update = MatrixOf(*update, job.slots);
  job.rows_out = rows->element_count() ? rows->typed_data() : nullptr;

  const size_t read_only = tables.size() - written.size();
  for (size_t i = 0; i < tables.size(); ++i) {
    ffi::AnyBuffer table = *tables.get<ffi::AnyBuffer>(i);
    if (i >= read_only &&
        (*written.get<ffi::AnyBuffer>(i - read_only))->untyped_data() != table.untyped_data()) {
      return ffi::Error::Internal("jaxsparse: XLA did not alias a table to its result");
    }
    (has_param && i == 0 ? job.param : job.state[i - has_param]) = MatrixOf(table, table_rows);
  }
  if (!job.grad.data) job.grad = {nullptr, job.arithmetic, job.param.width};
  Run({job}, Borrow(threads));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxsparse

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_step, jaxsparse::StepArrays,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<int32_t>("rule")
                                  .Attr<int32_t>("flags")
                                  .Attr<int64_t>("table_rows")
                                  .Attr<int64_t>("last_axis")
                                  .Attr<bool>("has_param")
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::U32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::S32>>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::Buffer<xla::ffi::S32>>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .RemainingRets());

// Raised whenever the calling convention changes, so that a stale build is noticed.
extern "C" int jaxsparse_protocol() { return 2; }

extern "C" int jaxsparse_use_instruction_set(int set) {
  return jaxsparse::UseInstructionSet(static_cast<jaxsparse::InstructionSet>(set));
}

#pragma GCC visibility pop
