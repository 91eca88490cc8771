// Programmatic dependent launch (PDL) lets a kernel start while the one ahead of it in the same call still runs.
//
// Each block of such a kernel calls `pdl_wait` before it ends, and releases the next kernel only after its own
// predecessor has ended. Until the wait it may therefore read whatever does not come from that predecessor. With
// `Overlap::kSetup` that is nothing, and with `kAllButRows` it is everything but the rows of its first operand. A
// kernel that releases the next one sooner says in its launch's struct what that one may then read.
//
// ptxas may move a non-coherent load (`__ldg`, `ld.global.nc`) above the wait. So a kernel that waits has no such load,
// and a call's last kernel releases nothing, because XLA's kernels, which come next, do have them.
#pragma once

#include <cutlass/cutlass.h>

namespace jax_cutlass {

// Lets the next kernel start, once every block has called this or ended.
CUTLASS_DEVICE void pdl_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits for the kernel ahead, if it still runs. `next_overlaps` is the field of the launch's `Stream`.
CUTLASS_DEVICE void pdl_wait(bool next_overlaps) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (next_overlaps) pdl_release();
}

// Loads from an operand, through the non-coherent path unless the kernel `kWaits`.
template <bool kWaits, class T>
CUTLASS_DEVICE T load_operand(const T* address) {
  return kWaits ? *address : __ldg(address);
}

}  // namespace jax_cutlass
