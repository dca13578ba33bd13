// Defines the interface of a rule's kernel. rules/lazy.h and rules/exact.h have the rules, and
// rules/list.h lists them.
//
// A rule is a struct, templated on the compute dtype T, that
// - derives from State<...>, which declares its state arrays;
// - has a kName, equal to the `kernel` of its Rule in Python;
// - reads its hyperparameters from a Hyper in its constructor; and
// - steps one Row in operator(), which updates the state and writes scale * direction to `update`.
//
// The first three make up the kernel's name and signature. When the library is loaded, Python
// compares them with its own declaration of the rule.
#pragma once

#include <cstdint>
#include <string>

#include "base/job.h"
#include "base/loops.h"

namespace jaxsparse {

// Points to one row of each operand, `size` columns long. The state arrays that a rule lacks are
// null. `update` may alias `grad`, so a rule must read a column's gradient before writing its
// update.
template <class T>
struct Row {
  int64_t size;
  const T* grad;
  const T* param;
  T *first, *second;  // The first two state arrays.
  void* third;        // The third state array, the only one that may hold a count or a record.
  T* update;
  const T *later_first, *later_second;  // The state of an upcoming row, to be prefetched.
};

// Hands a rule its hyperparameters, in order.
class Hyper {
 public:
  // Reads from `scalars`. If `names` is given, the name of everything that is read is appended to
  // it, which is how a kernel's signature is recorded.
  explicit Hyper(const Scalars& scalars, std::string* names = nullptr)
      : scalars_(scalars), names_(names) {}

  // Returns the factor that turns the rule's direction into the update.
  double Scale() const { return scalars_.scale; }

  // Returns the next hyperparameter. `name` goes into the signature, and plays no part in the
  // lookup.
  double Next(const char* name) {
    Note(name);
    return scalars_.hyper[next_++];
  }

  // Returns exact AdamW's history.
  const Matrix& History() {
    Note("history[]");
    return scalars_.history;
  }

 private:
  void Note(const char* name) {
    if (names_) Append(*names_, name);
  }
  [[gnu::noinline]] static void Append(std::string& names, const char* name) {
    names.append(" ").append(name);
  }

  const Scalars& scalars_;
  std::string* const names_;
  int next_ = 0;
};

// Holds the two weights of an exponential moving average. Python supplies both, because computing 1
// - decay in float32 would lose digits.
template <class T>
struct EmaWeights {
  T decay, one_minus_decay;

  // Reads the two numbers of the hyperparameter `name`.
  EmaWeights(Hyper& h, const char* name) : decay(h.Next(name)), one_minus_decay(h.Next(name)) {}
  // Returns `average` after it takes in `sample`.
  T Blend(T average, T sample) const { return one_minus_decay * sample + decay * average; }
};

// Returns the mean of the squares of x[0] to x[size - 1].
template <class T>
T MeanSquare(const T* x, int64_t size) {
  return SumOf<T>(size, [=](int64_t i) { return x[i] * x[i]; }) / static_cast<T>(size);
}

// Says what a state array holds, as Slot does in _backend/rule.py. A row here is one run of the
// table's last axis, so a table with more than two axes has several such rows for each id.
enum class Holds { kNothing, kNumberPerEntry, kNumberPerRow, kCountPerRow, kRecordPerRow };

// The number of columns in a record of exact AdamW.
constexpr int kRecordWidth = 6;

// Returns whether `holds` is one number, count or record for a whole row.
constexpr bool IsPerRow(Holds holds) { return holds > Holds::kNumberPerEntry; }

// Returns how many numbers the first or second state array has for a row of `row_size` columns.
constexpr int64_t Numbers(Holds holds, int64_t row_size) {
  return holds == Holds::kNumberPerEntry ? row_size : holds == Holds::kNumberPerRow;
}

// Declares a rule's state arrays, in the order of its Rule in Python. Every rule derives from it.
// A count or a record must be kC, so a rule with only one other array leaves kB as kNothing.
template <Holds kA = Holds::kNothing, Holds kB = Holds::kNothing, Holds kC = Holds::kNothing>
struct State {
  static_assert(kA < Holds::kCountPerRow && kB < Holds::kCountPerRow);
  static constexpr Holds kFirst = kA, kSecond = kB, kThird = kC;
  static constexpr bool kRowwise = IsPerRow(kA) || IsPerRow(kB) || IsPerRow(kC);
  // A rule overrides these defaults by declaring a constant of the same name.
  static constexpr bool kReadsGrad = true, kReadsParam = false;

  // Calls f(i) for each column i of row `r`, vectorized, and prefetches the upcoming row's state.
  template <class T, class F>
  static void ForEachEntry(const Row<T>& r, const F& f) {
    const ScatteredRow<T> first{r.later_first}, second{r.later_second};
    const SequentialRow<T> update{r.update};
    if constexpr (kA != Holds::kNumberPerEntry) {
      ForEach(r.size, f, update);
    } else if constexpr (kB != Holds::kNumberPerEntry) {
      ForEach(r.size, f, first, update);
    } else {
      ForEach(r.size, f, first, second, update);
    }
  }
};

}  // namespace jaxsparse
