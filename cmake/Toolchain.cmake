# Finds nvcc, CUTLASS, XLA's FFI headers and nanobind among the Python packages that pyproject.toml lists for the build.
# Enables CUDA, and sets CUTLASS_INCLUDE_DIR, CUTLASS_VERSION, XLA_INCLUDE_DIR and JAXLIB_VERSION.

# Sets `variable` to an `expression` in `package`, the importlib.metadata.Distribution of that `name`.
function(query_package variable name expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as metadata; package = metadata.distribution('${name}'); print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks the package ${name}. Build with `pip install .` or `make build`, "
                        "or install tool.scikit-build.build.requires from pyproject.toml.")
  endif()
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  query_package(cuda_root nvidia-cuda-nvcc "package.locate_file('nvidia/cu13')")
  set(CMAKE_CUDA_COMPILER "${cuda_root}/bin/nvcc" CACHE FILEPATH "CUDA compiler")
  # nvcc looks for its libraries in lib64, and the wheels put them in lib.
  set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} -L\"${cuda_root}/lib\"" CACHE STRING "Flags for nvcc")
endif()
set(CMAKE_CUDA_ARCHITECTURES 80) # For CMake's compiler check alone: each set of kernels names its own.
enable_language(CUDA)

set(CUTLASS_INCLUDE_DIR "${PROJECT_SOURCE_DIR}/third_party/cutlass/include")
if(NOT EXISTS "${CUTLASS_INCLUDE_DIR}/cutlass/version.h")
  query_package(CUTLASS_INCLUDE_DIR nvidia-cutlass "package.locate_file('cutlass_library/source/include')")
endif()
file(STRINGS "${CUTLASS_INCLUDE_DIR}/cutlass/version.h" version_lines REGEX "^#define CUTLASS_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . CUTLASS_VERSION)

query_package(XLA_INCLUDE_DIR jaxlib "package.locate_file('jaxlib/include')")
query_package(JAXLIB_VERSION jaxlib "package.version")

query_package(nanobind_ROOT nanobind "package.locate_file('nanobind/cmake')")
find_package(nanobind CONFIG REQUIRED)

message(STATUS "CUDA ${CMAKE_CUDA_COMPILER_VERSION}, CUTLASS ${CUTLASS_VERSION}, headers of jaxlib ${JAXLIB_VERSION}")
