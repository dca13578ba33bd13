// What the kernel of a rule is made of. rules.h has the rules, and rule_list.h lists them.
//
// A rule is a struct that derives from State<...>, has a kName, reads its hyperparameters in its
// constructor, and steps one row in operator(), which writes scale * direction. All but the last go
// into a signature, which Python compares with its own declaration of the rule on loading.
#pragma once

#include <cstdint>
#include <string>

#include "base/job.h"
#include "base/loops.h"

namespace jaxsparse {

// One row of every operand. `update` may be `grad` itself. Those that a rule lacks are null.
template <class T>
struct Row {
  int64_t size;
  const T* grad;
  const T* param;
  T *first, *second;
  void* third;  // The only state that may be a count or a record.
  T* update;
  const T *later_first, *later_second;  // The same place in a row whose turn is near.
};

// Hands a rule its hyperparameters, in order. Given a string, it also notes there what was read.
class Hyper {
 public:
  explicit Hyper(const Scalars& scalars, std::string* names = nullptr)
      : scalars_(scalars), names_(names) {}

  double Scale() const { return scalars_.scale; }

  double Next(const char* name) {
    Note(name);
    return scalars_.hyper[next_++];
  }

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

template <class T>
struct EmaWeights {
  T decay, one_minus_decay;

  EmaWeights(Hyper& h, const char* name) : decay(h.Next(name)), one_minus_decay(h.Next(name)) {}
  T Blend(T average, T sample) const { return one_minus_decay * sample + decay * average; }
};

template <class T>
T MeanSquare(const T* x, int64_t size) {
  return SumOf<T>(size, [=](int64_t i) { return x[i] * x[i]; }) / static_cast<T>(size);
}

// What a table of state holds, as Slot says in Python. A row is one run of the table's last axis.
enum class Holds { kNothing, kNumberPerEntry, kNumberPerRow, kCountPerRow, kRecordPerRow };

constexpr int kRecordWidth = 6;

constexpr bool IsPerRow(Holds holds) { return holds > Holds::kNumberPerEntry; }

constexpr int64_t Numbers(Holds holds, int64_t row_size) {
  return holds == Holds::kNumberPerEntry ? row_size : holds == Holds::kNumberPerRow;
}

template <Holds kA = Holds::kNothing, Holds kB = Holds::kNothing, Holds kC = Holds::kNothing>
struct State {
  static_assert(kA < Holds::kCountPerRow && kB < Holds::kCountPerRow);
  static constexpr Holds kFirst = kA, kSecond = kB, kThird = kC;
  static constexpr bool kRowwise = IsPerRow(kA) || IsPerRow(kB) || IsPerRow(kC);
  // A rule hides these with its own where they are untrue.
  static constexpr bool kReadsGrad = true, kReadsParam = false;

  template <class T, class F>
  static void ForEachEntry(const Row<T>& r, const F& f) {
    const Later<T> first{r.later_first}, second{r.later_second};
    const Stream<T> update{r.update};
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
