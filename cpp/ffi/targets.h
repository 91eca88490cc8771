// The custom calls that the extension offers.
#pragma once

#include "ffi/v1.h"

namespace jax_cutlass::ffi {

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Exported programs and compilation caches hold these names: a call whose operands or attributes change their
// meaning gets a new version.
inline const Target kTargets[] = {
    {"jax_cutlass_launches_v2", handler<run_launches>},
    {"jax_cutlass_grouped_product_v1", handler<v1::grouped_product>},
    {"jax_cutlass_activated_product_v1", handler<v1::activated_product>},
    {"jax_cutlass_activation_gradient_v1", handler<v1::activation_gradient>},
    {"jax_cutlass_weight_gradient_v1", handler<v1::weight_gradient>},
    {"jax_cutlass_multi_product_v1", handler<v1::multi_product>},
    {"jax_cutlass_streamed_product_v1", handler<v1::streamed_product>},
    {"jax_cutlass_quantize_v1", handler<v1::quantize>},
    {"jax_cutlass_route_v1", handler<v1::route>},
    {"jax_cutlass_combine_v1", handler<v1::combine>},
};

}  // namespace jax_cutlass::ffi
