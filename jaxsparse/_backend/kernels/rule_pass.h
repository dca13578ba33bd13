// Applying a job's rule to a block of rows.
#pragma once

#include "job.h"
#include "loops.h"

namespace jaxsparse {

// What a rule works on besides its tables of state: contiguous, a row for each of the block's.
template <class T>
struct Operands {
  const T* grad;  // If null, each row's entries are summed when its turn comes.
  const T* param;
  T* first;  // The first table's rows, if that is stored in half precision.
  T* update;
  T* spare_row;
};

// A rule behind a pointer, so that the other passes are compiled once and not once for each rule.
template <class T>
using RulePass = void (*)(const Job&, const Block&, const Operands<T>&);

template <class T>
RulePass<T> RulePassOf(const Job& job);

}  // namespace jaxsparse
