// Lets a kernel start while the one ahead of it in the same call still runs: programmatic dependent launch.
//
// Each block of such a kernel calls `take_turn` before it ends, and so lets the next kernel start only after its own
// predecessor has ended. Until then it may therefore read whatever does not come from that predecessor. With
// `Overlap::kSetup` that is nothing, and with `kAllButRows` everything but the rows of its first operand.
#pragma once

#include <cutlass/cutlass.h>

#include "kernels/arch/device.h"

namespace jax_cutlass {

// Does nothing in a kernel that has not overlapped, or the second time.
CUTLASS_DEVICE void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  int64_t blocks;
  int threads, shared_bytes = 0, cluster_size = 1;
};

// For a kernel that calls `take_turn`. One that is launched in any other way does not overlap.
template <class Arguments>
void launch_in_turn(Stream stream, void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments,
                    const char* action) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(grid.cluster_size), 1, 1};
  }
  if (stream.overlap != Overlap::kNone && device_facts(stream.device).has_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = size_t(grid.shared_bytes),
                                  .stream = stream.handle,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments), action);
}

// The limit belongs to the kernel, and other threads launch it too, so it must be the same in every call.
template <class Arguments>
void reserve_shared_memory(void (*kernel)(Arguments), int bytes) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
}

}  // namespace jax_cutlass
