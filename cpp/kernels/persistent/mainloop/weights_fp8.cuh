// This is the W8A8 main loop with swap-AB. It serves plain FP8, and the epilogues that the faster one in
// unswapped_fp8.cuh lacks.
//
// The tensor cores add FP8 products with few bits. So each stage is accumulated apart, then scaled and promoted to
// float32: one consumer does that while the other multiplies, in ping-pong. Those extra accumulators limit a block's
// tile to 112 rows. The 16 lines that this frees in a stage hold, for each consumer and row, the product of the two
// scales.
#pragma once

#include "kernels/persistent/mainloop/fp8_factors.cuh"
#include "kernels/persistent/mainloop/scale_channels.cuh"

namespace jax_cutlass::persistent {

// Fetches scales ahead of their stages. A lane has those of four rows, which make one of `scales_in`'s vectors.
class Fp8Feeder : public Weights16::Feeder {
 public:
  static constexpr int kBatchSteps = 3;  // Scales are fetched a batch ahead, which must outlast a miss in L2.

  CUTLASS_DEVICE Fp8Feeder(const Fp8Factors& weights, const WideTile& tile, const IndexedRows& x, int part,
                           int end_step)
      : Weights16::Feeder(weights.values, tile, x, part, end_step),
        weights_(weights),
        end_(end_step),
        first_block_(part * end_step) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = lane() / 4 * 16 + i / 2 * 8 + lane() % 4 * 2 + i % 2;
      const int row = line < tile.own_rows() ? x.source(tile.own_first_row() + line) : 0;
      x_[i] = weights.x_scales.offset(x.holds(row) ? row : 0);
    }
    w_ = weights.panel_scales(tile, lane() % 4, part);
    fetch(tile.k_begin);
  }

  CUTLASS_DEVICE void begin_batch(int step) {
    current_ = next_;
    fetch(step + kBatchSteps);
  }

 protected:
  // A batch has the scales of this lane's rows at every step, and that of panel `lane % 4` at step `lane / 4`.
  struct Batch {
    float x[kBatchSteps][4], w;
  };

  CUTLASS_DEVICE void fetch(int first_step) {
    if (first_step >= end_) return;
    const BlockScales& x_scales = weights_.x_scales;
    CUTLASS_PRAGMA_UNROLL
    for (int in_batch = 0; in_batch < kBatchSteps; ++in_batch) {
      const int block = first_block_ + min(first_step + in_batch, end_ - 1);
      const float* of_block = x_scales.data + int64_t(block) * x_scales.depth_stride;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) next_.x[in_batch][i] = x_scales.data ? __ldg(of_block + x_[i]) : 1.f;
    }
    next_.w = weights_.w_scales[0].data && !weights_.w_scales[0].are_ones
                  ? __ldg(w_ + min(first_step + lane() / 4, end_ - 1))
                  : 1.f;
  }

  const Fp8Factors& weights_;
  const int end_, first_block_;
  uint32_t x_[4];
  const float* w_;
  Batch current_, next_;
};

struct WeightsFp8 : Fp8Factors {
  static constexpr bool kMayBeTall = false, kNeedsBFloat16 = false, kSkipsPanels = false;
  static constexpr bool kHasSpareRegisters = false, kCopiesScales = false;
  static constexpr int kRowUnits = 7, kRowGrain = kRowUnit;
  static constexpr int kMaxHeight = kRowUnits * WideTile::kHeightPerUnit;

  PanelChannelScales channel_scales;

  WeightsFp8(const Product& product, TileLayout) : Fp8Factors(product), channel_scales(product) {}

  // Finds a consumer's scales, which serve both its panels since they lie in one block. Vector `4 * i + j` has those of
  // the four rows from `16 * i` on whose accumulators lane `j` holds.
  static CUTLASS_DEVICE float4* scales_in(uint8_t* stage, int consumer) {
    return reinterpret_cast<float4*>(stage + WideTile::kRowOperandOffset + kMaxHeight * kLineBytes) + 32 * consumer;
  }

  struct Feeder : Fp8Feeder {
    using Fp8Feeder::Fp8Feeder;

    CUTLASS_DEVICE void write(int in_batch, SharedStorage& shared, int slot) const {
      uint8_t* stage = shared.stages[slot];
      const float* x = current_.x[in_batch];
      CUTLASS_PRAGMA_UNROLL
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const float w = __shfl_sync(kAllLanes, current_.w, 4 * in_batch + 2 * consumer);
        scales_in(stage, consumer)[lane()] = {x[0] * w, x[1] * w, x[2] * w, x[3] * w};
      }
      // One lane then arrives at the stage's barrier for all. ptxas drops this wait, as the warp has not diverged, and
      // so racecheck reports a race on the scales of every lane but that one.
      __syncwarp();
      ptx::compiler_fence();
    }
  };

  template <class Element>
  CUTLASS_DEVICE void multiply(const WideTile& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators) const {
    using E4m3 = cutlass::float_e4m3_t;
    using E5m2 = cutlass::float_e5m2_t;
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulators) sum = 0;
    // To keep the code small, these multiply the full height. What they find past the tile's rows is not stored.
    if (w_is_e5m2 && x_is_e5m2) return loop<E5m2, E5m2, kMaxHeight>(tile.steps(), consumer, stages, accumulators);
    if (w_is_e5m2) return loop<E5m2, E4m3, kMaxHeight>(tile.steps(), consumer, stages, accumulators);
    if (x_is_e5m2) return loop<E4m3, E5m2, kMaxHeight>(tile.steps(), consumer, stages, accumulators);
    with_height<kRowUnits>(
        tile, [&]<int kHeight>() { loop<E4m3, E4m3, kHeight>(tile.steps(), consumer, stages, accumulators); });
    channel_scales.apply(tile, consumer, accumulators);
  }

 private:
  template <class W, class X, int kHeight>
  CUTLASS_DEVICE void loop(int steps, int consumer, StageReader& stages, Accumulators& accumulators) const {
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<2 * kSlice>>;
    using Mma = decltype(cute::SM90::GMMA::ss_op_selector<W, X, float, Shape>());
    using Operand = OperandDescriptor<true>;
    constexpr int kFresh = kHeight / 2;

    float fresh[kFresh] = {};
    uint8_t* next_stage = stages.wait();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      uint8_t* stage = next_stage;
      const bool more = step + 1 < steps;
      const uint32_t address = ptx::shared_address(stage);
      float4 scales[kHeight / 16];
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < 2; ++own) {
        // 1. Start the panel's wgmmas into fresh accumulators.
        const int panel = 2 * consumer + own;
        pin<kFresh>(fresh);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int slice = 0; slice < kSlicesPerStep; ++slice) {
          wgmma<Mma, kHeight>(fresh, slice > 0, Operand::at(address + panel * kPanelBytes, slice),
                              Operand::at(address + WideTile::kRowOperandOffset, slice));
        }
        cute::warpgroup_commit_batch();

        // 2. While they run, read the scales, or wait for the next stage.
        if (own == 0) {
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kHeight / 16; ++i) scales[i] = scales_in(stage, consumer)[4 * i + lane() % 4];
        }
        if (own == 1 && more) next_stage = stages.wait();

        // 3. Scale the fresh accumulators, and promote them.
        cute::warpgroup_wait<0>();
        pin<kFresh>(fresh);
        if (own == 1) stages.release(more);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kFresh; ++i) {
          const float4 four = scales[i / 8];
          float& sum = accumulators[own * kAccumulators / 2 + i];
          sum = fmaf(fresh[i], i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z), sum);
        }
      }
    }
  }
};

}  // namespace jax_cutlass::persistent
