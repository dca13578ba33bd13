// Compiles a function once for each instruction set, and chooses among the variants at run time.
#pragma once

#include <atomic>
#include <cstdint>

namespace jaxsparse {

// Lists the sets from narrowest to widest, in the order of INSTRUCTION_SETS in kernels/abi.py.
enum class InstructionSet : int32_t { kBaseline, kAvx2, kAvx512 };

// Returns the size of one vector register of `set`.
constexpr int64_t VectorBytes(InstructionSet set) { return 16 << static_cast<int32_t>(set); }

// Returns whether this processor can run code that was compiled for `set`.
inline bool Supports(InstructionSet set) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (set == InstructionSet::kAvx2) return __builtin_cpu_supports("avx2");
  if (set == InstructionSet::kAvx512) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
#endif
  return set == InstructionSet::kBaseline;
}

// The set that the kernels use. It starts as the widest that the processor supports.
inline std::atomic<InstructionSet> instruction_set{
    Supports(InstructionSet::kAvx512) ? InstructionSet::kAvx512
    : Supports(InstructionSet::kAvx2) ? InstructionSet::kAvx2
                                      : InstructionSet::kBaseline};

// Makes later kernel calls use `set`. Returns false, and changes nothing, if the processor lacks
// it.
inline bool UseInstructionSet(InstructionSet set) {
  if (!Supports(set)) return false;
  instruction_set = set;
  return true;
}

// Holds one wrapper of kFunction for each instruction set. A `target` attribute applies only to the
// function that carries it, so `flatten` inlines kFunction and all its callees into the wrapper.
template <auto kFunction, class Signature = decltype(kFunction)>
struct Variants;

template <auto kFunction, class Result, class... Args>
struct Variants<kFunction, Result (*)(Args...)> {
  [[gnu::flatten]] static Result Baseline(Args... args) { return kFunction(args...); }
#if defined(__x86_64__)
  [[gnu::flatten, gnu::target("avx2")]] static Result Avx2(Args... args) {
    return kFunction(args...);
  }
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] static Result Avx512(
      Args... args) {
    return kFunction(args...);
  }
#endif
};

// Returns a pointer to kFunction as compiled for kSet. Outside x86-64 that is always the baseline.
template <InstructionSet kSet, auto kFunction>
decltype(kFunction) CompiledFor() {
#if defined(__x86_64__)
  if constexpr (kSet == InstructionSet::kAvx512) return Variants<kFunction>::Avx512;
  if constexpr (kSet == InstructionSet::kAvx2) return Variants<kFunction>::Avx2;
  if constexpr (kSet == InstructionSet::kBaseline)
#endif
    return Variants<kFunction>::Baseline;
}

// Returns a pointer to kFunction as compiled for the instruction set in use.
template <auto kFunction>
decltype(kFunction) Vectorized() {
  using Set = InstructionSet;
  if (instruction_set == Set::kAvx512) return CompiledFor<Set::kAvx512, kFunction>();
  if (instruction_set == Set::kAvx2) return CompiledFor<Set::kAvx2, kFunction>();
  return CompiledFor<Set::kBaseline, kFunction>();
}

}  // namespace jaxsparse
