// The ring of stages between the wgmma streamer's loading warp and its consumers.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/arch/barrier.cuh"
#include "kernels/arch/warpgroup.cuh"
#include "kernels/streamer/schedule.cuh"

namespace jax_cutlass::streamer {

using sm90::Barrier, sm90::kLineBytes, sm90::lane;

constexpr int kMaxStages = 12;
constexpr int kStageAlignment = 8 * kLineBytes;  // The period of the swizzle

struct RingBarriers {
  Barrier full[kMaxStages], empty[kMaxStages];

  // Needs a whole warp. A stage is full after one thread's TMA loads and every lane's `cp.async`s.
  CUTLASS_DEVICE void init(int consumer_warps) {
    if (lane() < kMaxStages) {
      full[lane()].init(1 + 32);
      empty[lane()].init(consumer_warps);
    }
    cutlass::arch::fence_barrier_init();
  }
};

// A warp's place in the ring. How many stages fit is known only at launch.
template <int kStageBytes>
struct RingCursor {
  RingBarriers& barriers;
  uint8_t* memory;
  int stages;
  bool copies_tokens;  // Whether `cp.async` writes what wgmma reads
  int slot = 0;
  uint32_t phase = 0;

  CUTLASS_DEVICE uint8_t* acquire() {
    barriers.empty[slot].wait(phase - 1);
    return memory + slot * kStageBytes;
  }
  CUTLASS_DEVICE Barrier& barrier() { return barriers.full[slot]; }
  CUTLASS_DEVICE void commit() {
    barrier().arrive_after_copies();
    advance();
  }

  CUTLASS_DEVICE const uint8_t* wait() {
    barriers.full[slot].wait(phase);
    if (copies_tokens) ptx::fence_async_proxy();
    return memory + slot * kStageBytes;
  }
  CUTLASS_DEVICE void release() {
    __syncwarp();
    if (cute::elect_one_sync()) barriers.empty[slot].arrive();
    __syncwarp();
    advance();
  }

  CUTLASS_DEVICE void advance() {
    if (++slot == stages) slot = 0, phase ^= 1;
  }
};

}  // namespace jax_cutlass::streamer
