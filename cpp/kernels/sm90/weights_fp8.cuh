// The main loop for FP8 factors.
//
// The tensor cores sum FP8 products with few bits. So each stage is summed apart, then scaled and added in float32:
// one consumer does that while the other multiplies. Those extra sums limit a block's tile to 112 rows. The 16 lines
// that this frees in a stage hold, for each panel and row, the product of the two scales.
#pragma once

#include "kernels/sm90/fp8_factors.cuh"

namespace jax_cutlass::sm90 {

// `kAnyTypes`: whether an operand may be e5m2.
template <bool kAnyTypes>
struct WeightsFp8 : Fp8Factors {
  static constexpr bool kMayBeTall = false;
  static constexpr int kRowUnits = 7, kRowGrain = kRowUnit;
  static constexpr int kMaxHeight = kRowUnits * WideTile::kHeightPerUnit;

  WeightsFp8(const Factors& factors, int columns, bool gated) : Fp8Factors(factors, columns, gated) {
    require(kAnyTypes || !(w_is_e5m2 || x_is_e5m2), "this product takes no e5m2");
  }

  // A panel's scales. Vector `4 * i + j` has those of the four rows from `16 * i` on whose sums lane `j` holds.
  static CUTLASS_DEVICE float4* scales_in(uint8_t* stage, int panel) {
    return reinterpret_cast<float4*>(stage + WideTile::kRowOperandOffset + kMaxHeight * kLineBytes) + 32 * panel;
  }

  static CUTLASS_DEVICE int line(int vector, int i) { return vector / 4 * 16 + i / 2 * 8 + vector % 4 * 2 + i % 2; }

  struct Feeder : Fp8Feeder<WeightsFp8> {
    using Feeder::Fp8Feeder::Fp8Feeder;

    CUTLASS_DEVICE void write(int in_round, SharedStorage& shared, int slot) const {
      uint8_t* stage = shared.stages[slot];
      const float* x = this->current_.x[in_round];
      float w[WideTile::kColumnPanels];
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < 4; ++panel) w[panel] = __shfl_sync(kAllLanes, this->current_.w, 4 * in_round + panel);
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < 4; ++panel) {
        if (panel % 2 && !this->weights_.values.gated) continue;
        scales_in(stage, panel)[lane()] = {x[0] * w[panel], x[1] * w[panel], x[2] * w[panel], x[3] * w[panel]};
      }
      __syncwarp();
      ptx::compiler_fence();
    }
  };

  template <class Element>
  CUTLASS_DEVICE void multiply(const WideTile& tile, int consumer, StageReader& stages, Accumulators& sums) const {
    using E4m3 = cutlass::float_e4m3_t;
    using E5m2 = cutlass::float_e5m2_t;
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : sums) sum = 0;
    if constexpr (kAnyTypes) {
      // To keep the code small, these multiply the full height. What they find past the tile's rows is not stored.
      if (w_is_e5m2 && x_is_e5m2) return loop<E5m2, E5m2, kMaxHeight>(tile.steps(), consumer, stages, sums);
      if (w_is_e5m2) return loop<E5m2, E4m3, kMaxHeight>(tile.steps(), consumer, stages, sums);
      if (x_is_e5m2) return loop<E4m3, E5m2, kMaxHeight>(tile.steps(), consumer, stages, sums);
    }
    with_height<kRowUnits>(tile,
                           [&]<int kHeight>() { loop<E4m3, E4m3, kHeight>(tile.steps(), consumer, stages, sums); });
  }

 private:
  template <class W, class X, int kHeight>
  CUTLASS_DEVICE void loop(int steps, int consumer, StageReader& stages, Accumulators& sums) const {
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<2 * kSlice>>;
    using Mma = decltype(cute::SM90::GMMA::ss_op_selector<W, X, float, Shape>());
    using Operand = OperandDescriptor<true>;
    constexpr int kSums = kHeight / 2;

    float fresh[kSums] = {};
    uint8_t* next_stage = stages.wait();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      uint8_t* stage = next_stage;
      const bool more = step + 1 < steps;
      const uint32_t address = ptx::shared_address(stage);
      float4 scales[kHeight / 16];
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < 2; ++own) {
        const int panel = 2 * consumer + own;
        pin<kSums>(fresh);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int slice = 0; slice < kSlicesPerStep; ++slice) {
          wgmma<Mma, kHeight>(fresh, slice > 0, Operand::at(address + panel * kPanelBytes, slice),
                              Operand::at(address + WideTile::kRowOperandOffset, slice));
        }
        cute::warpgroup_commit_batch();
        // Shared memory's bandwidth limits this loop, and an ungated consumer's panels lie in one block.
        if (own == 0 || values.gated) {
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kHeight / 16; ++i) scales[i] = scales_in(stage, panel)[4 * i + lane() % 4];
        }
        if (own == 1 && more) next_stage = stages.wait();  // Here it costs nothing.
        cute::warpgroup_wait<0>();
        pin<kSums>(fresh);
        if (own == 1) stages.release(more);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSums; ++i) {
          const float4 four = scales[i / 8];
          float& sum = sums[own * kAccumulators / 2 + i];
          sum = fmaf(fresh[i], i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z), sum);
        }
      }
    }
  }
};

}  // namespace jax_cutlass::sm90
