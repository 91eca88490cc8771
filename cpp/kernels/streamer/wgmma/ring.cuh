// Defines the ring of stages between the wgmma streamer's producers and its consumers.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/arch/barrier.cuh"
#include "kernels/arch/warpgroup.cuh"
#include "kernels/streamer/schedule.cuh"

namespace jax_cutlass::streamer {

using sm90::Barrier, sm90::kLineBytes, sm90::lane;

constexpr int kMaxStages = 12;
constexpr int kStageAlignment = 8 * kLineBytes;  // The swizzle repeats after so many bytes.

struct RingBarriers {
  Barrier full[kMaxStages], empty[kMaxStages];

  // One thread calls this: if lanes shared the barriers out, ptxas would loop over them with a fence for each. A stage
  // is full after one thread's TMA loads and every copying lane's `cp.async`s.
  CUTLASS_DEVICE void init(int copying_warps, int consumer_warps) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kMaxStages; ++i) full[i].init(1 + 32 * copying_warps), empty[i].init(consumer_warps);
    cutlass::arch::fence_barrier_init();
  }
};

// A cursor is a warp's place in the ring. How many stages fit is known only at launch.
template <int kStageBytes>
struct RingCursor {
  static constexpr int kBytes = kStageBytes;
  RingBarriers& barriers;
  uint8_t* memory;
  int stages;
  bool copies_tokens;  // If so, `cp.async` writes what wgmma reads, which needs a proxy fence.
  int slot = 0;
  uint32_t phase = 0;

  CUTLASS_DEVICE uint8_t* stage() { return memory + slot * kStageBytes; }
  CUTLASS_DEVICE Barrier& barrier() { return barriers.full[slot]; }

  CUTLASS_DEVICE uint8_t* acquire() {
    barriers.empty[slot].wait(phase - 1);
    return stage();
  }
  CUTLASS_DEVICE void commit() {
    barrier().arrive_after_copies();
    advance();
  }

  CUTLASS_DEVICE const uint8_t* wait() {
    barriers.full[slot].wait(phase);
    if (copies_tokens) ptx::fence_async_proxy();
    return stage();
  }
  CUTLASS_DEVICE void release() {
    release(slot);
    advance();
  }
  CUTLASS_DEVICE void release(int any_slot) {
    __syncwarp();
    if (cute::elect_one_sync()) barriers.empty[any_slot].arrive();
    __syncwarp();
  }

  CUTLASS_DEVICE void advance() {
    if (++slot == stages) slot = 0, phase ^= 1;
  }
};

// This is the cursor of a consumer that takes the next stage before it is done with the last.
template <class Ring>
struct OverlappedStages {
  Ring& ring;
  int latest = 0, earlier = 0;
  bool is_new = false, has_come = false;

  CUTLASS_DEVICE const uint8_t* wait() {
    const uint8_t* stage = ring.wait();
    earlier = latest, latest = ring.slot;
    ring.advance();
    return stage;
  }
  CUTLASS_DEVICE void release(int age) { ring.release(age ? earlier : latest); }

  CUTLASS_DEVICE void ask(bool advances) {
    earlier = latest, is_new = advances;
    has_come = ring.barrier().has_completed(ring.phase);
  }
  CUTLASS_DEVICE const uint8_t* take() {
    if (__builtin_expect(is_new && !has_come, false)) ring.barrier().wait(ring.phase);
    ptx::compiler_fence();
    if (ring.copies_tokens) ptx::fence_async_proxy();
    latest = is_new ? ring.slot : latest;
    ring.slot += is_new;
    if (ring.slot == ring.stages) ring.slot = 0, ring.phase ^= 1;
    return ring.memory + latest * Ring::kBytes;
  }
  CUTLASS_DEVICE void release_behind() { ring.release(earlier); }
};

}  // namespace jax_cutlass::streamer
