cmake_minimum_required(VERSION 3.18)
project(layerline_kernels LANGUAGES C)

find_package(Threads REQUIRED)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS engine/backends/cpu/kernels/*.c)

# The same sources make one library per instruction set; Python picks one at run time.
function(add_kernels isa)
  add_library(${isa} MODULE ${KERNEL_SOURCES})
  set_target_properties(${isa} PROPERTIES
    PREFIX "" OUTPUT_NAME "_kernels_${isa}" C_STANDARD 11 C_VISIBILITY_PRESET hidden)
  # Contraction would let the compiler round one sum differently in two tile shapes.
  target_compile_options(${isa} PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${isa} PRIVATE Threads::Threads m)
  install(TARGETS ${isa} LIBRARY DESTINATION layerline/engine/backends/cpu)
endfunction()

add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
endif()
