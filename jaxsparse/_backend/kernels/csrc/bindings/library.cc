// Defines the entry points through which Python checks and configures the library itself.
#include <cstdint>
#include <string>

#include "base/instruction_set.h"
#include "step/rule_pass.h"

#pragma GCC visibility push(default)

// Returns the ABI version, which must equal VERSION in kernels/abi.py. Raise both whenever an entry
// point changes, so that a stale build is noticed. Adding or changing a rule needs no new version,
// since Python compares the rules through jaxsparse_kernel.
extern "C" int jaxsparse_protocol() { return 7; }

// Writes the name and signature of kernel number `index`. Returns false past the last kernel.
extern "C" bool jaxsparse_kernel(int64_t index, const char** name, const char** signature) {
  const auto& kernels = jaxsparse::Kernels();
  if (index >= static_cast<int64_t>(kernels.size())) return false;
  *name = kernels[index].name.data(), *signature = kernels[index].signature.c_str();
  return true;
}

// Makes later calls use the InstructionSet numbered `set`. Returns 0 if the processor lacks it.
extern "C" int jaxsparse_use_instruction_set(int set) {
  return jaxsparse::UseInstructionSet(static_cast<jaxsparse::InstructionSet>(set));
}

#pragma GCC visibility pop
