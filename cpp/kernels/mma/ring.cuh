// This is the multistage `cp.async` main loop. It takes steps along k through a ring of stages, and adds up their
// products.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/mma/operands.cuh"

namespace jax_cutlass::mma {

// The ring knows a recipe only through its operands.
template <class Operands, class Shape>
concept RingOperands = requires(Operands operands, char* stage, int step) {
  int{Operands::kStageBytes};
  operands.load(stage, step);  // This starts the copies of one step. Steps come in order.
} && (requires(Operands operands, char* stage, int rows, Accumulators<Shape>& accumulators) {
  operands.multiply(stage, rows, accumulators);  // `multiply_stages` needs this,
} || requires(char* stage, int k, Accumulators<Shape>& accumulators) {
  Operands::slice(stage, k).add_product_to(accumulators);  // and `multiply_slices` needs this.
});

template <class Shape, RingOperands<Shape> Operands>
class Ring {
  static constexpr int kStages = Shape::kStages, kStageBytes = Operands::kStageBytes;

 public:
  // The ring takes the steps `[begin, end)`. Its operands are made from `arguments` and `begin`.
  template <class... Arguments>
  CUTLASS_DEVICE Ring(char* shared, int begin, int end, const Arguments&... arguments)
      : operands_(arguments..., begin), shared_(shared), begin_(begin), end_(end) {}

  // Starts the first loads.
  CUTLASS_DEVICE Ring& start() {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int slot = 0; slot < kStages - 1; ++slot) load(slot, begin_ + slot);
    return *this;
  }

  // Starts the first loads too, and calls `wait()` between those of the weights and those of the tokens.
  template <class Wait>
  CUTLASS_DEVICE Ring& start_with_weights(Wait wait) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int slot = 0; slot < min(kStages - 1, end_ - begin_); ++slot) {
      operands_.load_weights(shared_ + slot * kStageBytes, begin_ + slot);
    }
    wait();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int slot = 0; slot < kStages - 1; ++slot) {
      if (begin_ + slot < end_) operands_.load_tokens(shared_ + slot * kStageBytes, begin_ + slot);
      cute::cp_async_fence();
    }
    return *this;
  }

  // Multiplies a stage at a time. `rows` is how many of this warp's tokens exist. Afterwards the ring's memory is free.
  CUTLASS_DEVICE void multiply_stages(int rows, Accumulators<Shape>& accumulators) {
    int full = 0, free = kStages - 1;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = begin_; step < end_; ++step) {
      cute::cp_async_wait<kStages - 2>();
      // One barrier says both that this step's stage has landed and that the last step's has been read.
      __syncthreads();
      load(free, step + kStages - 1);
      if (Shape::kTokenWarps == 1 || rows > 0) operands_.multiply(shared_ + full * kStageBytes, rows, accumulators);
      free = full;
      full = after(full);
    }
    __syncthreads();
  }

  // Multiplies a slice at a time, for work that the tensor cores bound. Each slice of 16 words is read while the one
  // before it is multiplied, so that they have work during a barrier too. `tile_rows` counts every warp's tokens.
  CUTLASS_DEVICE void multiply_slices(int tile_rows, Accumulators<Shape>& accumulators) {
    load(kStages - 1, begin_ + kStages - 1);
    cute::cp_async_wait<kStages - 1>();
    __syncthreads();
    // A straight loop that also rounds to TF32 would spill.
    if (Shape::Recipe::kWords == 1 && Shape::kTokenBlocks * Shape::kChannelBlocks >= 32 &&
        tile_rows > Shape::kTokens - 8 * Shape::kTokenBlocks) {
      run_slices</*kStraight=*/true>(true, accumulators);
    } else {
      run_slices<false>(Shape::kTokenWarps == 1 || tile_rows > Shape::warp_token(), accumulators);
    }
    cute::cp_async_wait<0>();
    __syncthreads();
  }

 private:
  // Only in a loop with no branch does ptxas spread the loads among the MMAs. Those past the end of k read nothing.
  template <bool kStraight>
  CUTLASS_DEVICE void run_slices(bool has_tokens, Accumulators<Shape>& accumulators) {
    constexpr int kSlices = Shape::kDepth * Shape::Recipe::kWords / 16;
    int full = 0;
    auto next = operands_.slice(shared_, 0);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = begin_; step < end_; ++step) {
      CUTLASS_PRAGMA_UNROLL
      for (int slice = 1; slice <= kSlices; ++slice) {
        const auto current = next;
        const int spent = full;
        if (slice == kSlices) {
          cute::cp_async_wait<kStages - 2>();
          __syncthreads();
          full = after(full);
        }
        next = operands_.slice(shared_ + full * kStageBytes, slice % kSlices * 16);
        if (has_tokens) current.add_product_to(accumulators);
        if (slice == kSlices) load<kStraight>(spent, step + kStages);
      }
    }
  }

  static CUTLASS_DEVICE int after(int slot) { return slot == kStages - 1 ? 0 : slot + 1; }

  template <bool kEvenPastEnd = false>
  CUTLASS_DEVICE void load(int slot, int step) {
    if (kEvenPastEnd || step < end_) operands_.load(shared_ + slot * kStageBytes, step);
    // An empty group is committed too, so that a wait always counts back the same number of groups.
    cute::cp_async_fence();
  }

  Operands operands_;
  char* shared_;
  int begin_, end_;
};

// Accumulators lie in shared memory as [token][channel]. The padding keeps a fragment's stores in different banks.
constexpr int accumulator_pitch(int channels) { return channels + 4; }

// Stores the first `rows` of this warp's tokens. `to` is the row of the first.
template <class Shape>
CUTLASS_DEVICE void store_accumulators(const Accumulators<Shape>& accumulators, int rows, float* to) {
  constexpr int kPitch = accumulator_pitch(Shape::kChannels);
  const int lane = threadIdx.x % 32;
  float* mine = to + lane % 4 * 2 * kPitch + Shape::warp_channel() + lane / 4;
  CUTLASS_PRAGMA_UNROLL
  for (int t = 0; t < Shape::kTokenBlocks; ++t) {
    if (t > 0 && t * 8 >= rows) break;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * Shape::kChannelBlocks; ++i)
      mine[(t * 8 + i % 2) * kPitch + i / 2 * 8] = accumulators[t][i / 4][i % 4];
  }
}

}  // namespace jax_cutlass::mma
