#include "kernels/arch/device.h"

#include <map>
#include <mutex>

#include "kernels/common/types.h"

namespace jax_cutlass {

const DeviceFacts& device_facts(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceFacts> known;
  std::lock_guard lock(mutex);
  if (auto found = known.find(device); found != known.end()) return found->second;

  auto attribute = [device](cudaDeviceAttr name) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, name, device), "querying the GPU");
    return value;
  };
  return known[device] = {
             .compute_capability =
                 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
             .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
             .shared_memory_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
  };
}

}  // namespace jax_cutlass
