// The custom call that the extension offers to XLA.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_cutlass::ffi {

// Exported programs and compilation caches hold this name. When operands or attributes change their meaning, it gets a
// new version, so that an old program fails and never misruns.
inline constexpr const char* kTarget = "jax_cutlass_launches_v2";

// Loads a call's kernels before its program starts. Loading waits for every stream, so in the middle of a program it
// would stall, and beside a collective that waits for this device it could hang.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame);

// Enqueues a call's launches. XLA may capture that in a CUDA graph, so it never waits or reads device memory.
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame);

}  // namespace jax_cutlass::ffi
