// Under the mma.sync streamer's stream-K, blocks leave their parts of a shared tile in scratch memory, and a second
// launch adds them up.
#pragma once

#include "kernels/mma/ring.cuh"
#include "kernels/streamer/schedule.cuh"

namespace jax_cutlass::streamer {

// `accumulators` is in shared memory.
template <class Shape>
CUTLASS_DEVICE void store_partial(const Params& p, int slot, int rows, const float* accumulators) {
  float* partial = p.partials + int64_t{slot} * Shape::kTokens * Shape::kChannels;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = 4 * threadIdx.x; i < rows * Shape::kChannels; i += 4 * Shape::kThreads) {
    const float* four =
        accumulators + i / Shape::kChannels * accumulator_pitch(Shape::kChannels) + i % Shape::kChannels;
    *reinterpret_cast<float4*>(partial + i) = *reinterpret_cast<const float4*>(four);
  }
}

void finish_shared_tiles(Stream stream, DType element, const Params& params, int tokens, int channels);

}  // namespace jax_cutlass::streamer
