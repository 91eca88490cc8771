// Describes each GPU, by device ordinal, and checks what a plan asks of it.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass {

struct DeviceFacts {
  int compute_capability;  // This is 90 for 9.0.
  int multiprocessors;
  int shared_memory_per_block;  // A kernel must opt in to get this much.

  // Each says that the card has the feature and that this build has code which uses it there. Cards after Hopper run
  // the PTX for Ampere and Ada, so they have only the last.
  bool has_wgmma;           // The kernels that use wgmma also load by TMA.
  bool has_clusters;        // Blocks can read each other's shared memory.
  bool has_pdl;             // PDL is programmatic dependent launch: see pdl.cuh.
  bool has_vector_atomics;  // One atomic instruction adds four floats.
  bool has_fp8_mma;         // `mma.sync` takes FP8.
};

const DeviceFacts& device_facts(int device);

// These throw if a plan was made for a card that can do more than this one, as an exported program's may be.
void require_wgmma(Stream stream);
void require_clusters(Stream stream);
void require_fp8_mma(Stream stream);

}  // namespace jax_cutlass
