cmake_minimum_required(VERSION 3.26...4.1)
project(jax_cutlass LANGUAGES CXX)

option(JAX_CUTLASS_CHECK_KERNELS "Fail when ptxas spills registers, serialises wgmma or ignores setmaxnreg" ON)
option(JAX_CUTLASS_REGISTER_REPORT "Print ptxas's report of each kernel's registers and memory" OFF)
option(JAX_CUTLASS_SIMULATOR "Also build the simulator on which the tests run kernels without a GPU" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# With the runtime linked in, the module imports where there is no driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
include(cmake/Toolchain.cmake)
include(cmake/Kernels.cmake)

# A file's suffix names the cards that it is compiled for.
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS cpp/kernels/*.sm90a.cu)
file(GLOB_RECURSE ampere_sources CONFIGURE_DEPENDS cpp/kernels/*.sm80.cu)
file(GLOB_RECURSE ada_sources CONFIGURE_DEPENDS cpp/kernels/*.sm89.cu)
file(GLOB_RECURSE generic_sources CONFIGURE_DEPENDS cpp/kernels/*.cu cpp/kernels/*.cc)
list(REMOVE_ITEM generic_sources ${hopper_sources} ${ampere_sources} ${ada_sources})
file(GLOB ffi_sources CONFIGURE_DEPENDS cpp/ffi/*.cc)

add_library(handlers OBJECT ${ffi_sources})
target_include_directories(handlers PUBLIC cpp)
target_include_directories(handlers SYSTEM PUBLIC ${XLA_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(handlers PUBLIC -Wall -Wextra)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS cpp/module.cc)
link_objects(_native handlers)
# Keep the static CUDA runtime private: JAX and PyTorch load their own into the same process.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

# Hopper-only instructions (wgmma, setmaxnreg) need the "a" target, which has no forward-compatible PTX.
add_kernels(_native hopper_kernels TARGETS "compute_90a,code=sm_90a" SOURCES ${hopper_sources})
# Every multiple of 16 is a tile height.
target_compile_definitions(hopper_kernels PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
# Newer cards compile the PTX. Hopper's code for the tiled kernels comes from that same PTX, so testing it tests theirs.
add_kernels(_native ampere_kernels TARGETS "compute_80,code=[compute_80,sm_80,sm_90]" SOURCES ${ampere_sources})
add_kernels(_native ada_kernels TARGETS "compute_89,code=[compute_89,sm_89]" SOURCES ${ada_sources})
add_kernels(_native generic_kernels TARGETS "compute_80,code=[compute_80,sm_80]" "compute_90,code=sm_90"
            SOURCES ${generic_sources})
set_property(SOURCE cpp/module.cc PROPERTY COMPILE_DEFINITIONS
  JAX_CUTLASS_JAXLIB_VERSION="${JAXLIB_VERSION}"
  JAX_CUTLASS_CUTLASS_VERSION="${CUTLASS_VERSION}"
  JAX_CUTLASS_ARCHITECTURES="sm_80 sm_89 sm_90 sm_90a compute_80 compute_89")

install(TARGETS _native LIBRARY DESTINATION jax_cutlass)

if(JAX_CUTLASS_SIMULATOR)
  add_subdirectory(tests/simulator)
endif()
