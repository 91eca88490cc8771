// Facts about each GPU, by device ordinal.
#pragma once

namespace jax_cutlass {

struct DeviceFacts {
  int compute_capability;  // 90 for 9.0
  int multiprocessors;
  int shared_memory_per_block;  // With the opt-in
};

const DeviceFacts& device_facts(int device);

}  // namespace jax_cutlass
