// Wraps Hopper's mbarrier, a barrier in shared memory that also counts the bytes that TMA brings.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include <cutlass/arch/barrier.h>

#include "kernels/arch/ptx.cuh"

namespace jax_cutlass::sm90 {

// CUTLASS 4.2's barrier does not stop the compiler from moving shared-memory accesses across it.
class Barrier {
  using Raw = cutlass::arch::ClusterTransactionBarrier;

 public:
  CUTLASS_DEVICE void init(int arrivals) { Raw::init(&word_, arrivals); }
  CUTLASS_DEVICE uint64_t* word() { return &word_; }

  // Waits until the barrier has completed its `phase`, counted from 0. Phase -1 is complete from the start.
  // Only the parity counts, so the caller must know that the barrier is in that phase or the next.
  CUTLASS_DEVICE void wait(uint32_t phase) {
    Raw::wait(&word_, phase & 1);
    ptx::compiler_fence();
  }

  // Tells, without waiting, whether `wait` would return at once. If so, it stands for that wait.
  CUTLASS_DEVICE bool has_completed(uint32_t phase) { return Raw::test_wait(&word_, phase & 1, true); }

  CUTLASS_DEVICE void arrive() {
    ptx::compiler_fence();
    Raw::arrive(&word_);
  }
  CUTLASS_DEVICE void arrive_in_block(int rank, bool arrives) {
    ptx::compiler_fence();
    Raw::arrive(&word_, rank, arrives);
  }
  // Does the same without a branch, at the barrier whose address in the cluster is given.
  static CUTLASS_DEVICE void arrive_at(uint32_t address, bool arrives) {
    asm volatile(
        "{\n"
        ".reg .pred arrives;\n"
        "setp.ne.u32 arrives, %1, 0;\n"
        "@arrives mbarrier.arrive.shared::cluster.b64 _, [%0];\n"
        "}" ::"r"(address),
        "r"(uint32_t(arrives))
        : "memory");
  }
  CUTLASS_DEVICE uint32_t address_in_block(int rank) { return cute::set_block_rank(ptx::shared_address(&word_), rank); }
  CUTLASS_DEVICE void arrive_expecting(int bytes) { Raw::arrive_and_expect_tx(&word_, bytes); }
  CUTLASS_DEVICE void arrive_expecting_in_block(int rank, int bytes) {
    Raw::arrive_and_expect_tx(&word_, bytes, rank, true);
  }
  // Arrives once this thread's `copy_async`s so far have landed.
  CUTLASS_DEVICE void arrive_after_copies() {
    ptx::compiler_fence();
    cutlass::arch::cpasync_barrier_arrive_noinc(&word_);
  }

 private:
  uint64_t word_;
};

}  // namespace jax_cutlass::sm90
