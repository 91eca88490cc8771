// The custom calls that the extension offers.
#pragma once

#include "ffi/call.h"

namespace jax_cutlass::ffi {

void grouped_product(const Call& call);
void activated_product(const Call& call);
void activation_gradient(const Call& call);
void weight_gradient(const Call& call);
void multi_product(const Call& call);
void streamed_product(const Call& call);
void quantize(const Call& call);
void route(const Call& call);
void combine(const Call& call);

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Exported programs and compilation caches hold these names: a call whose operands or attributes change their
// meaning gets a new version.
inline const Target kTargets[] = {
    {"jax_cutlass_grouped_product_v1", handler<grouped_product>},
    {"jax_cutlass_activated_product_v1", handler<activated_product>},
    {"jax_cutlass_activation_gradient_v1", handler<activation_gradient>},
    {"jax_cutlass_weight_gradient_v1", handler<weight_gradient>},
    {"jax_cutlass_multi_product_v1", handler<multi_product>},
    {"jax_cutlass_streamed_product_v1", handler<streamed_product>},
    {"jax_cutlass_quantize_v1", handler<quantize>},
    {"jax_cutlass_route_v1", handler<route>},
    {"jax_cutlass_combine_v1", handler<combine>},
};

}  // namespace jax_cutlass::ffi
