// Applying a job's rule to a block of rows.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/job.h"
#include "base/loops.h"

namespace jaxsparse {

// What a rule works on besides its tables of state: contiguous, a row for each of the block's.
template <class T>
struct Operands {
  const T* grad;  // If null, each row's entries are summed when its turn comes.
  const T* param;
  T* first;  // The first table's rows, if that is stored in half precision.
  T* update;
  T* spare_row;
  Matrix written;  // The table that the next pass writes, if its rows should be fetched meanwhile.
};

// A rule behind a pointer, so that the other passes are compiled once and not once for each rule.
template <class T>
using RulePass = void (*)(const Job&, const Block&, const Operands<T>&);

// Picks the loop for a job's width and for this processor.
template <class T>
using PassChooser = RulePass<T> (*)(const Job&);

struct Kernel {
  std::string_view name;
  std::string signature;
  bool reads_param, is_identity;
  std::tuple<PassChooser<float>, PassChooser<double>> choosers;

  template <class T>
  RulePass<T> PassFor(const Job& job) const {
    return std::get<PassChooser<T>>(choosers)(job);
  }
};

// One for each rule in rule_list.h.
const std::vector<Kernel>& Kernels();

}  // namespace jaxsparse
