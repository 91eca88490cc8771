// Launches one of the streamer's kernels, whose clusters are sized at run time.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass::streamer {

struct Grid {
  int blocks, cluster_size, threads;
  // The limit belongs to the kernel, and other threads launch it too, so it must be the same in every call.
  int shared_bytes, most_shared_bytes;
};

template <class Arguments>
void launch_clusters(Stream stream, void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.most_shared_bytes),
             "reserving the streamer's shared memory");
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(grid.cluster_size), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = size_t(grid.shared_bytes),
                                  .stream = stream.handle,
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster_size > 1};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments), "launching the streamer");
}

}  // namespace jax_cutlass::streamer
