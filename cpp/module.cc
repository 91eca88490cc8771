// The Python module: the table of handlers, and what they were built with.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <cuda_runtime_api.h>

#include "ffi/handlers.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  module.def("handlers", [] {
    nb::dict stages, handlers;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(jax_cutlass::ffi::initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(jax_cutlass::ffi::execute));
    handlers[jax_cutlass::ffi::kTarget] = stages;
    return handlers;
  });

  module.def("build_info", [] {
    nb::dict info;
    info["cuda"] = std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
    info["cutlass"] = JAX_CUTLASS_CUTLASS_VERSION;
    info["jaxlib"] = JAX_CUTLASS_JAXLIB_VERSION;
    info["architectures"] = JAX_CUTLASS_ARCHITECTURES;
    return info;
  });
}
