// Streams a piece of a tile through a ring of stages, and leaves its float32 sums in shared memory.
//
// The operands are swapped: weights take the MMA's 16-wide M side and tokens its N side, which is only 8 wide. The
// work is bound by memory, so what counts is that all stages but one are in flight at every moment.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/streamer/operands.cuh"

namespace jax_cutlass::streamer {

template <class Shape, class Operands>
class Mainloop {
  static constexpr int kStageBytes = Operands::kStageBytes;
  static constexpr int kChannelBlocks = Shape::kChannelBlocks, kTokenBlocks = Shape::kTokenBlocks;

 public:
  // The sums are [token][channel]. The padding keeps a fragment's stores in different banks.
  static constexpr int kSumPitch = Shape::kChannels + 4;
  static constexpr int kSums = Shape::kTokens * kSumPitch;

  // A short k needs only some of the ring, and so leaves room for more blocks. The sums, one set for each warp along
  // the depth, take the ring's place once it has drained.
  static constexpr int shared_bytes(int steps) {
    return cute::max(cute::min(Shape::kStages, steps) * kStageBytes, int{Shape::kDepthWarps * kSums * sizeof(float)});
  }

  // Fills the ring, so that the caller can do other work while the first loads are in flight.
  CUTLASS_DEVICE Mainloop(const Params& p, const Tile& tile, const Piece& piece, char* shared)
      : operands_(p, tile, piece.begin), shared_(shared), rows_(tile.rows), begin_(piece.begin), end_(piece.end) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int slot = 0; slot < Shape::kStages - 1; ++slot) load(slot, begin_ + slot);
  }

  // Returns the sums. Other threads' parts of them are visible after a barrier.
  CUTLASS_DEVICE float* run() {
    Sums<Shape> sums = {};
    int full = 0, free = Shape::kStages - 1;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = begin_; step < end_; ++step) {
      cute::cp_async_wait<Shape::kStages - 2>();
      // One barrier says both that this step's stage has landed and that the last step's has been read.
      __syncthreads();
      load(free, step + Shape::kStages - 1);
      operands_.multiply(shared_ + full * kStageBytes, rows_, sums);
      free = full;
      full = full == Shape::kStages - 1 ? 0 : full + 1;
    }
    __syncthreads();
    return add_warps(sums);
  }

 private:
  CUTLASS_DEVICE void load(int slot, int step) {
    if (step < end_) operands_.load(shared_ + slot * kStageBytes, step);
    cute::cp_async_fence();  // Even when empty, so that a wait always counts back the same number of groups.
  }

  CUTLASS_DEVICE float* add_warps(const Sums<Shape>& sums) const {
    float* total = reinterpret_cast<float*>(shared_);
    const int lane = threadIdx.x % 32;
    float* mine = total + Shape::depth_warp() * kSums + lane % 4 * 2 * kSumPitch + Shape::warp_channel() + lane / 4;
    CUTLASS_PRAGMA_UNROLL
    for (int t = 0; t < kTokenBlocks; ++t) {
      if (t > 0 && t * 8 >= rows_) break;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * kChannelBlocks; ++i) {
        mine[(t * 8 + i % 2) * kSumPitch + i / 2 * 8] = sums[t][i / 4][i % 4];
      }
    }
    if constexpr (Shape::kDepthWarps > 1) {
      __syncthreads();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = threadIdx.x * 4; i < rows_ * Shape::kChannels; i += Shape::kThreads * 4) {
        float4* four = reinterpret_cast<float4*>(total + i / Shape::kChannels * kSumPitch + i % Shape::kChannels);
        float4 sum = *four;
        CUTLASS_PRAGMA_UNROLL
        for (int warp = 1; warp < Shape::kDepthWarps; ++warp) {
          const float4 part = four[warp * kSums / 4];
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        *four = sum;
      }
    }
    return total;
  }

  Operands operands_;
  char* shared_;
  int rows_, begin_, end_;
};

}  // namespace jax_cutlass::streamer
