// The first version's custom calls, which stored programs still make. Their buffers and attributes must never change.
#pragma once

#include "ffi/call.h"

namespace jax_cutlass::ffi::v1 {

void grouped_product(const Call& call);
void activated_product(const Call& call);
void activation_gradient(const Call& call);
void weight_gradient(const Call& call);
void multi_product(const Call& call);
void streamed_product(const Call& call);
void quantize(const Call& call);
void route(const Call& call);
void combine(const Call& call);

}  // namespace jax_cutlass::ffi::v1
