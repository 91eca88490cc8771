// Moves a call's buffers that do not start on a multiple of 16 bytes, as TMA and vector loads need, to ones that do.
//
// XLA hands a call a contiguous slice where it lies, whatever its offset, which keeps scanned weights free. Lowering
// has XLA copy the odd slices that it can see, but one that is cut beyond a `jit` boundary shows only here.
#pragma once

#include "ffi/call.h"

namespace jax_cutlass::ffi {

class AlignedCopies {
 public:
  // Enqueues the copies of the operands, and points the call's buffers to the aligned memory.
  AlignedCopies(Call& call, xla::ffi::ScratchAllocator& allocator);

  bool empty() const { return copies_.empty(); }
  void copy_results_back() const;

 private:
  struct Copy {
    void *original, *aligned;
    int64_t bytes;
    bool is_result = false;
  };

  Stream stream_;
  std::vector<Copy> copies_;
};

// Frees the memory of copies whose CUDA graphs are gone. It must not be called while a stream is captured.
void free_idle_copies(int device);

}  // namespace jax_cutlass::ffi
