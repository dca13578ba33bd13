# Builds libjaxsparse.so, the CPU kernels, from jaxsparse/_backend/kernels/csrc.
cmake_minimum_required(VERSION 3.18)
project(jaxsparse LANGUAGES NONE)

option(JAXSPARSE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# Without a compiler or jaxlib's headers, the package installs without kernels and runs on XLA alone.
# A compile error still fails the install.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: installing jaxsparse without its CPU kernels.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The CPU kernels need GCC or Clang: installing jaxsparse without them.")
  return()
endif()

if(NOT XLA_INCLUDE_DIR)
  find_package(Python COMPONENTS Interpreter REQUIRED)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(WARNING "No jaxlib headers: installing jaxsparse without its CPU kernels.")
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS jaxsparse/_backend/kernels/csrc/*.cc)
add_library(kernels MODULE ${sources})
target_compile_features(kernels PRIVATE cxx_std_17)
target_include_directories(kernels PRIVATE jaxsparse/_backend/kernels/csrc)
target_include_directories(kernels SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
# -ffp-contract=off forbids fused multiply-add, so that every instruction set rounds alike.
# The other -f flags let the compiler vectorize the loops.
target_compile_options(kernels PRIVATE
  -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # Clang's `flatten` inlines only one level of calls, and a function that is not inlined is
  # compiled without AVX. A huge threshold inlines the rest (see base/instruction_set.h).
  target_compile_options(kernels PRIVATE "SHELL:-mllvm -inline-threshold=100000")
  # Clang would also unroll a fixed-length loop before vectorizing it, which leaves the loop scalar.
  target_compile_options(kernels PRIVATE -fno-unroll-loops)
endif()
set_target_properties(kernels PROPERTIES
  PREFIX "" OUTPUT_NAME libjaxsparse SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
if(JAXSPARSE_SANITIZE)
  target_compile_options(kernels PRIVATE -O1 -g1 -fsanitize=address,undefined,float-cast-overflow
    -fno-sanitize-recover=all)
  target_link_options(kernels PRIVATE -fsanitize=address,undefined)
endif()
install(TARGETS kernels LIBRARY DESTINATION jaxsparse/_backend/kernels)
