#include "kernels/arch/device.h"

#include <map>
#include <mutex>

namespace jax_cutlass {
namespace {

constexpr const char* kHopper = "a Hopper GPU (compute capability 9.0)";

void require_card(bool is_able, const char* planned, const DeviceFacts& device) {
  if (is_able) return;
  const int capability = device.compute_capability;
  throw std::invalid_argument(std::string("this program was lowered or exported for ") + planned +
                              ", and this GPU has compute capability " + std::to_string(capability / 10) + "." +
                              std::to_string(capability % 10) + ": export it again on a GPU of this kind");
}

}  // namespace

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
  const int capability =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  const bool is_hopper = capability == 90;
  return known[device] = {
             .compute_capability = capability,
             .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
             .shared_memory_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
             .has_wgmma = is_hopper,
             .has_clusters = is_hopper,
             .has_pdl = is_hopper,
             .has_vector_atomics = is_hopper,
             .has_fp8_mma = capability >= 89,
  };
}

void require_wgmma(Stream stream) {
  const DeviceFacts& device = device_facts(stream.device);
  require_card(device.has_wgmma, kHopper, device);
}

void require_clusters(Stream stream) {
  const DeviceFacts& device = device_facts(stream.device);
  require_card(device.has_clusters, kHopper, device);
}

void require_fp8_mma(Stream stream) {
  const DeviceFacts& device = device_facts(stream.device);
  require_card(device.has_fp8_mma, "a GPU with FP8 tensor cores (compute capability 8.9 or later)", device);
}

}  // namespace jax_cutlass
