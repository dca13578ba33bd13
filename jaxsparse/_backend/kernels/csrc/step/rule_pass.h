// Applies a job's rule to a block of rows, and lists the kernels that the library has.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/job.h"
#include "base/loops.h"

namespace jaxsparse {

// Points to what a rule works on besides the state arrays. `grad`, `param`, `first` and `update`
// are contiguous and in the compute dtype T, with a row for each row of the block.
template <class T>
struct Operands {
  const T* grad;  // If null, the pass sums each row's entries just before it steps the row.
  const T* param;
  T* first;  // A widened copy of the first state array if that is in half precision, or null.
  T* update;
  T* spare_row;    // Scratch memory for one row's summed gradient.
  Matrix written;  // The table that the next pass writes, to be prefetched. May be absent.
};

// Applies the job's rule to each row of the block, updating the state and writing operands.update.
// Calling the rule through a pointer lets the other passes be compiled once, not once for each
// rule.
template <class T>
using RulePass = void (*)(const Job&, const Block&, const Operands<T>&);

// Returns a rule's pass for the job's width and for the instruction set in use.
template <class T>
using PassChooser = RulePass<T> (*)(const Job&);

// Describes the compiled form of one rule.
struct Kernel {
  std::string_view name;
  std::string signature;  // What Python compares with its declaration of the rule.
  bool reads_param, is_identity;
  std::tuple<PassChooser<float>, PassChooser<double>> choosers;

  // Returns this rule's pass for `job`, in the compute dtype T.
  template <class T>
  RulePass<T> PassFor(const Job& job) const {
    return std::get<PassChooser<T>>(choosers)(job);
  }
};

// Returns a kernel for each rule in rules/list.h, in that order.
const std::vector<Kernel>& Kernels();

}  // namespace jaxsparse
