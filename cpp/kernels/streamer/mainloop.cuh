// Streams a tile's range of k through a ring of stages, and leaves its float32 accumulators in shared memory.
//
// The work is bound by memory, so what counts is that all stages but one are in flight at every moment.
#pragma once

#include "kernels/mma/ring.cuh"
#include "kernels/streamer/shared_expert.cuh"

namespace jax_cutlass::streamer {

template <class Shape, class Operands>
class Mainloop {
  static constexpr int kStageBytes = Operands::kStageBytes;

 public:
  static constexpr int kAccumulatorPitch = accumulator_pitch(Shape::kChannels);
  static constexpr int kAccumulators = Shape::kTokens * kAccumulatorPitch;

  // A short k needs only some of the ring, and so leaves room for more blocks. The accumulators, one set for each warp
  // along the depth, take the ring's place once it has drained.
  static constexpr int shared_bytes(int steps) {
    return cute::max(cute::min(Shape::kStages, steps) * kStageBytes,
                     int{Shape::kDepthWarps * kAccumulators * sizeof(float)});
  }

  // Fills the ring, so that the caller can do other work while the first loads are in flight.
  template <class P>
  CUTLASS_DEVICE Mainloop(const Params& p, const TileSource<P>& source, const KRange& range, char* shared)
      : ring_(shared, range.begin, range.end, source.p, source.in_x), shared_(shared), rows_(source.tile.rows) {
    p.starts_early ? ring_.start_with_weights([&] { pdl_wait(p.next_overlaps); }) : ring_.start();
  }

  // Returns the accumulators. Other threads' parts of them are visible after a barrier.
  CUTLASS_DEVICE float* run() {
    Accumulators<Shape> accumulators = {};
    ring_.multiply_stages(rows_, accumulators);
    return add_warps(accumulators);
  }

 private:
  CUTLASS_DEVICE float* add_warps(const Accumulators<Shape>& accumulators) const {
    float* total = reinterpret_cast<float*>(shared_);
    store_accumulators<Shape>(accumulators, rows_, total + Shape::depth_warp() * kAccumulators);
    if constexpr (Shape::kDepthWarps > 1) {
      __syncthreads();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = threadIdx.x * 4; i < rows_ * Shape::kChannels; i += Shape::kThreads * 4) {
        float4* four =
            reinterpret_cast<float4*>(total + i / Shape::kChannels * kAccumulatorPitch + i % Shape::kChannels);
        float4 sum = *four;
        CUTLASS_PRAGMA_UNROLL
        for (int warp = 1; warp < Shape::kDepthWarps; ++warp) {
          const float4 part = four[warp * kAccumulators / 4];
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        *four = sum;
      }
    }
    return total;
  }

  Ring<Shape, Operands> ring_;
  char* shared_;
  int rows_;
};

}  // namespace jax_cutlass::streamer
