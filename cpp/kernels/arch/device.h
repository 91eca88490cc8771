// Facts about each GPU, by device ordinal, and what a plan may ask of one.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass {

struct DeviceFacts {
  int compute_capability;  // 90 for 9.0
  int multiprocessors;
  int shared_memory_per_block;  // With the opt-in

  // Whether it runs the code that is compiled for sm_90a and sm_90, with wgmma, TMA and clusters. Later cards do not.
  bool runs_hopper_code() const { return compute_capability == 90; }
  bool has_fp8() const { return compute_capability >= 89; }
};

const DeviceFacts& device_facts(int device);

// They throw if a plan was made for a card that can do more than this one, as an exported program's may be.
void require_hopper(Stream stream);
void require_fp8(Stream stream);

}  // namespace jax_cutlass
