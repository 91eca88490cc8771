#include "kernels/arch/launch.h"

namespace jax_cutlass {

void enqueue_kernel(Stream stream, const void* kernel, const LaunchConfig& config, void** arguments,
                    const char* action) {
  if (stream.loads_only) {
    cudaFuncAttributes unused;  // Asking for them makes the driver load the kernel.
    return check_cuda(cudaFuncGetAttributes(&unused, kernel), action);
  }
  if (config.max_shared_bytes) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.max_shared_bytes),
               "reserving shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (config.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(config.cluster_size), 1, 1};
  }
  if (config.waits && stream.overlap != Overlap::kNone && device_facts(stream.device).has_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t launch{.gridDim = dim3(config.blocks, config.blocks_y),
                                  .blockDim = dim3(config.threads),
                                  .dynamicSmemBytes = size_t(config.shared_bytes),
                                  .stream = stream.handle,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelExC(&launch, kernel, arguments), action);
}

void leave_room_for_next(Stream stream, const void* kernel) {
  if (stream.loads_only || !device_facts(stream.device).has_pdl) return;
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
      "reserving shared memory");
}

void enqueue_clear(Stream stream, void* data, int64_t bytes) {
  if (!stream.loads_only) check_cuda(cudaMemsetAsync(data, 0, bytes, stream.handle), "clearing a buffer");
}

void enqueue_copy(Stream stream, void* to, const void* from, int64_t bytes) {
  if (stream.loads_only) return;
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream.handle), "copying a buffer");
}

}  // namespace jax_cutlass
