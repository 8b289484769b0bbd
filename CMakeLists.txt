cmake_minimum_required(VERSION 3.18)
project(umbel LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "Umbel's kernels need GCC 11+ or Clang 14+ on Linux or macOS (on Windows, use WSL).")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The same bits everywhere: the compiler may neither fuse nor reorder arithmetic.
set(EXACT_FLAGS -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)

file(GLOB SOURCES CONFIGURE_DEPENDS src/native/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${SOURCES})
target_compile_options(_native PRIVATE ${EXACT_FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_kernel_set name)
  add_library(${name} OBJECT src/native/kernels/kernels.cpp)
  target_compile_definitions(${name} PRIVATE UMBEL_SET=${name})
  target_compile_options(${name} PRIVATE -O2 ${EXACT_FLAGS} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernel_set(generic)
add_kernel_set(emulated_bf16 -DUMBEL_EMULATE_PAIRS)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  add_kernel_set(avx2 -mavx2 -mfma)
  add_kernel_set(avx512 ${AVX512})
  add_kernel_set(avx512_bf16 ${AVX512} -mavx512bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION umbel/ops)
