// Defines the entry points for JAX arrays, which XLA calls from inside a compiled program.
// kernels/ffi.py emits the calls, and the two files must agree on the order of operands and
// results.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "base/cores.h"
#include "base/job.h"
#include "ops/hash_table.h"
#include "ops/lookup.h"
#include "ops/overwrite.h"
#include "step/rule_pass.h"
#include "step/schedule.h"

namespace jaxsparse {
namespace {

namespace ffi = xla::ffi;
using Ids = ffi::Buffer<ffi::S32>;
using Words = ffi::Buffer<ffi::U32>;

// Wraps XLA's thread pool. Worker 0 is left to the calling thread. base/cores.h explains LeaveCore.
Pool PoolOf(ffi::ThreadPool& threads) {
  const auto start = [&threads](int64_t count, const Worker& worker) {
    const int core = CurrentCore();
    for (int64_t number = 1; number < count; ++number) {
      threads.Schedule([=] { LeaveCore(core), worker(number); });
    }
    LetWokenThreadsRun();
  };
  return {threads.num_threads(), start};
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

// Views `buffer` as a matrix of `rows` rows. An empty buffer stands for an absent operand.
Matrix MatrixOf(const ffi::AnyBuffer& buffer, int64_t rows) {
  if (buffer.element_count() == 0) return {};
  const int64_t width = buffer.element_count() / rows;
  return {buffer.untyped_data(), TypeOf(buffer.element_type()), rows, width};
}

Matrix MatrixOf(const ffi::AnyBuffer& buffer) { return MatrixOf(buffer, buffer.dimensions()[0]); }

const int32_t* IdsOf(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? buffer.typed_data<int32_t>() : nullptr;
}

// Calls f and turns its exceptions into errors. An exception that reached XLA would end the
// process.
template <class F>
ffi::Error Guarded(const F& f) {
  try {
    f();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted,
            "jaxsparse: there is no memory to sort the ids in. Use a smaller batch."};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxsparse: ") + error.what());
  }
}

// Throws unless an operand that is written in place shares its memory with its result.
void CheckAliased(const void* operand, const void* result) {
  if (operand != result) throw std::logic_error("XLA did not alias a table to its result");
}

// Removes the first name from the comma-separated `names`, and returns the kernel of that name.
const Kernel* NextKernel(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  for (const Kernel& kernel : Kernels()) {
    if (kernel.name == name) return &kernel;
  }
  throw std::invalid_argument("there is no kernel for the rule " + std::string(name));
}

// Lists the integers that the attribute `jobs` holds for each job, in order.
enum Field { kOutput, kFlags, kTableRows, kLastAxis, kHasParam, kStates, kFieldCount };

// Builds Jobs from a call's operands and results, which are those of all its jobs, concatenated.
class JobReader {
 public:
  JobReader(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  // Returns the next job, given its rule and its kFieldCount `fields`, and consumes its buffers.
  Job Next(const Kernel* kernel, const int64_t* fields) {
    Job job;
    job.kernel = kernel, job.output = static_cast<Output>(fields[kOutput]);
    job.flags = fields[kFlags];
    job.table_rows = fields[kTableRows], job.last_axis = fields[kLastAxis];
    ReadScalars(job);
    ReadGradient(job.grad);
    const bool writes_param = job.output == Output::kAdd;
    if (!writes_param) {
      job.result_rows = const_cast<int32_t*>(IdsOf(Result()));
      job.result = MatrixOf(Result());
    }
    if (fields[kHasParam])
      job.param = MatrixOf(writes_param ? Written() : Operand(), job.table_rows);
    for (int i = 0; i < fields[kStates]; ++i) job.state[i] = MatrixOf(Written(), job.table_rows);
    if (!job.grad.values.data) job.grad.values = {nullptr, job.compute_dtype, 0, job.param.width};
    return job;
  }

 private:
  void ReadScalars(Job& job) {
    const ffi::AnyBuffer scalars = Operand(), history = Operand(), seed = Operand();
    const size_t count = scalars.element_count();
    job.compute_dtype = TypeOf(scalars.element_type());
    job.scalars = job.compute_dtype == Type::kF64
                      ? Scalars(scalars.typed_data<double>(), count, MatrixOf(history))
                      : Scalars(scalars.typed_data<float>(), count, MatrixOf(history));
    if (job.Has(kStochastic)) std::copy_n(seed.typed_data<uint32_t>(), 2, job.seed.begin());
  }

  void ReadGradient(Entries& grad) {
    const ffi::AnyBuffer ids = Operand();
    grad.ids = IdsOf(ids), grad.count = ids.element_count();
    grad.values = MatrixOf(Operand());
    grad.source = IdsOf(Operand());
    grad.weights = MatrixOf(Operand());
  }

  ffi::AnyBuffer Operand() { return *operands_.get<ffi::AnyBuffer>(next_operand_++); }
  ffi::AnyBuffer Result() { return **results_.get<ffi::AnyBuffer>(next_result_++); }

  // Consumes an operand that is written in place, together with the result that aliases it.
  ffi::AnyBuffer Written() {
    const ffi::AnyBuffer table = Operand();
    CheckAliased(table.untyped_data(), Result().untyped_data());
    return table;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t next_operand_ = 0, next_result_ = 0;
};

// Runs a list of jobs. `rules` names the kernel of each, and `fields` is the attribute `jobs`.
ffi::Error StepArrays(ffi::ThreadPool threads, std::string_view rules,
                      ffi::Span<const int64_t> fields, ffi::RemainingArgs operands,
                      ffi::RemainingRets results) {
  return Guarded([&] {
    JobReader reader(operands, results);
    std::vector<Job> jobs;
    for (size_t at = 0; at < fields.size(); at += kFieldCount) {
      jobs.push_back(reader.Next(NextKernel(rules), &fields[at]));
    }
    Run(jobs, PoolOf(threads));
  });
}

// Pools equally many bags in each of several tables, into adjacent columns of `sums`. Each table
// has five operands: itself, its ids, its offsets, its weights and its invalid bags.
ffi::Error SumBagArrays(ffi::ThreadPool threads, ffi::RemainingArgs operands,
                        ffi::Result<ffi::AnyBuffer> sums) {
  return Guarded([&] {
    std::vector<Lookup> lookups;
    Matrix columns = MatrixOf(*sums);
    for (size_t at = 0; at < operands.size();) {
      const auto next = [&] { return *operands.get<ffi::AnyBuffer>(at++); };
      const auto table = next(), ids = next(), offsets = next(), weights = next(), invalid = next();
      const Bags bags{columns.rows, static_cast<int64_t>(ids.element_count()), IdsOf(ids),
                      IdsOf(offsets), MatrixOf(weights).data};
      columns.width = MatrixOf(table).width;
      lookups.push_back({MatrixOf(table), bags, 0, columns,
                         invalid.element_count() ? invalid.typed_data<bool>() : nullptr});
      columns.data += columns.width * SizeOf(columns.type);
    }
    SumBags(lookups, PoolOf(threads));
  });
}

ffi::Error DotRowArrays(ffi::ThreadPool threads, ffi::AnyBuffer table, Ids ids,
                        ffi::AnyBuffer other, Ids source, ffi::Result<ffi::AnyBuffer> dots) {
  return Guarded([&] {
    DotRows(MatrixOf(table), ids.typed_data(), MatrixOf(other), source.typed_data(),
            MatrixOf(*dots), PoolOf(threads));
  });
}

ffi::Error OverwriteArrays(ffi::ThreadPool threads, ffi::AnyBuffer table, Ids ids,
                           ffi::AnyBuffer values, ffi::Result<ffi::AnyBuffer> written) {
  return Guarded([&] {
    CheckAliased(table.untyped_data(), written->untyped_data());
    const int64_t given = values.dimensions()[0], row_bytes = values.size_bytes() / given;
    const int64_t rows = table.size_bytes() / row_bytes, count = ids.element_count();
    Overwrite({static_cast<char*>(table.untyped_data()), rows, row_bytes, ids.typed_data(), count,
               static_cast<char*>(values.untyped_data()), given == 1},
              PoolOf(threads));
  });
}

HashTable HashTableOf(const Words& keys, const Words& stamps, uint32_t capacity) {
  return {keys.typed_data(), stamps.typed_data(), static_cast<uint32_t>(keys.dimensions()[0]),
          capacity};
}

ffi::Error FindArrays(ffi::ThreadPool threads, uint32_t capacity, Words table_keys, Words stamps,
                      Words keys, ffi::Result<Ids> slots) {
  return Guarded([&] {
    Find(HashTableOf(table_keys, stamps, capacity), keys.typed_data(), slots->element_count(),
         slots->typed_data(), PoolOf(threads));
  });
}

ffi::Error InsertArrays(ffi::ThreadPool threads, uint32_t capacity, Words table_keys, Words stamps,
                        Words keys, ffi::Buffer<ffi::PRED> wanted, Words stamp,
                        ffi::Result<Words> new_table_keys, ffi::Result<Words> new_stamps,
                        ffi::Result<Ids> slots, ffi::Result<Ids> fresh,
                        ffi::Result<Words> evictions) {
  return Guarded([&] {
    CheckAliased(table_keys.untyped_data(), new_table_keys->untyped_data());
    CheckAliased(stamps.untyped_data(), new_stamps->untyped_data());
    *evictions->typed_data() =
        Insert(HashTableOf(table_keys, stamps, capacity), keys.typed_data(), wanted.typed_data(),
               slots->element_count(), *stamp.typed_data(), slots->typed_data(),
               fresh->typed_data(), PoolOf(threads));
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_step, StepArrays,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<std::string_view>("rules")
                                  .Attr<ffi::Span<const int64_t>>("jobs")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxsparse_sum_bags, SumBagArrays,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_dot_rows, DotRowArrays,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Ids>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Ids>()
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_overwrite, OverwriteArrays,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Ids>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_find, FindArrays,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<uint32_t>("capacity")
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Ret<Ids>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_insert, InsertArrays,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<uint32_t>("capacity")
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<Words>()
                                  .Ret<Words>()
                                  .Ret<Words>()
                                  .Ret<Ids>()
                                  .Ret<Ids>()
                                  .Ret<Words>());

#pragma GCC visibility pop

}  // namespace jaxsparse
