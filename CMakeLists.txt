cmake_minimum_required(VERSION 3.18)
project(layerline_kernels LANGUAGES C)

if(MSVC)
  message(FATAL_ERROR "The kernels use GCC's vector types: set CC to MinGW's gcc or to clang, and CMAKE_GENERATOR to Ninja.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CheckCSourceCompiles)
include(CheckSymbolExists)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS engine/backends/cpu/kernels/*.c)

# A library that Python loads from its package through ctypes.
function(add_native_library name package)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES
    PREFIX "" OUTPUT_NAME "_kernels_${name}" C_STANDARD 11 C_VISIBILITY_PRESET hidden)
  # Contraction would let the compiler round one sum differently in two tile shapes, or on two processors.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
  if(WIN32)
    set_target_properties(${name} PROPERTIES SUFFIX ".pyd")  # what Python's import system looks for
    target_link_options(${name} PRIVATE -static)
  else()
    find_package(Threads REQUIRED)
    target_link_libraries(${name} PRIVATE Threads::Threads m)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION layerline/${package})
endfunction()

# The same sources make one library per instruction set; Python picks one at run time.
function(add_kernels isa)
  add_native_library(${isa} engine/backends/cpu ${KERNEL_SOURCES})
  target_compile_definitions(${isa} PRIVATE ISA_${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
endfunction()

# The compiler knows its target, even when that is not this machine.
check_symbol_exists(__x86_64__ "" TARGETS_X86_64)
check_symbol_exists(__aarch64__ "" TARGETS_ARM64)

if(TARGETS_X86_64 AND WIN32 AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wa,-muse-unaligned-vector-move)  # on Windows, GCC does not align the stack for wide vectors
endif()

add_native_library(k_quants engine/files/convert engine/files/convert/k_quants.c)
add_kernels(generic)
if(TARGETS_X86_64)
  add_kernels(avx -mavx)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
  check_c_source_compiles("int main(void) { __asm__(\"tilerelease\"); }" ASSEMBLES_AMX)
  if(ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_definitions(avx512 PRIVATE WITH_AMX)
  endif()
elseif(TARGETS_ARM64)
  add_kernels(neon)
  add_kernels(neondot -march=armv8.2-a+dotprod)
endif()
