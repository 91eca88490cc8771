// The FP8 main loop with the rows of `x` on wgmma's M side.
//
// A thread then has 4 rows of its block's tile, not 28, so their scales take few registers and few loads, and the tile
// can be 128 rows tall. In return, it is multiplied in halves of 64 rows, and needs an epilogue of its own.
#pragma once

#include "kernels/sm90/fp8_factors.cuh"

namespace jax_cutlass::sm90 {

struct UnswappedFp8 : Fp8Factors {
  static constexpr bool kMayBeTall = false;
  static constexpr int kHalf = 64, kSumsPerHalf = kAccumulators / 2;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kClusterSize * kHalf;

  UnswappedFp8(const Factors& factors, int columns, bool gated) : Fp8Factors(factors, columns, gated) {
    require(factors.w.dtype == DType::kFloat8E4M3 && !x_is_e5m2, "the unswapped kernel takes only e4m3");
  }

  // Row `i` of the four whose sums a consumer's thread has, if `quad` is its index over 4.
  static CUTLASS_DEVICE int line(int quad, int i) { return i / 2 * kHalf + quad / 8 * 16 + i % 2 * 8 + quad % 8; }
  static CUTLASS_DEVICE int own_quad() { return threadIdx.x % kWarpgroup / 4; }

  struct Feeder : Fp8Feeder<UnswappedFp8> {
    using Fp8Feeder::Fp8Feeder;

    CUTLASS_DEVICE void write(int in_round, SharedStorage& shared, int slot) const {
      const float* x = current_.x[in_round];
      shared.row_scales[slot][lane()] = {x[0], x[1], x[2], x[3]};
      if (lane() / 4 == in_round) shared.panel_scales[slot][lane() % 4] = current_.w;
      __syncwarp();
      ptx::compiler_fence();
    }
  };

  // The sums are [half][panel][8 columns][row][column].
  template <class Element>
  CUTLASS_DEVICE void multiply(const WideTile& tile, int consumer, StageReader& stages, Accumulators& sums) const {
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : sums) sum = 0;
    if (tile.height() > kHalf) return loop<2>(tile.steps(), consumer, stages, sums);
    loop<1>(tile.steps(), consumer, stages, sums);
  }

 private:
  template <int kHalves>
  static CUTLASS_DEVICE void loop(int steps, int consumer, StageReader& stages, Accumulators& sums) {
    using E4m3 = cutlass::float_e4m3_t;
    using Shape = cute::Shape<cute::Int<kHalf>, cute::Int<2 * kPanel>, cute::Int<2 * kSlice>>;
    using Mma = decltype(cute::SM90::GMMA::ss_op_selector<E4m3, E4m3, float, Shape>());
    using Operand = OperandDescriptor<true>;

    float fresh[kSumsPerHalf] = {};
    stages.wait();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int slot = (stages.count - 1) % kStages;
      const bool more = step + 1 < steps;
      const uint32_t stage = ptx::shared_address(stages.shared.stages[slot]);
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        pin<kSumsPerHalf>(fresh);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int slice = 0; slice < kSlicesPerStep; ++slice) {
          wgmma<Mma, 2 * kPanel>(fresh, slice > 0,
                                 Operand::at(stage + WideTile::kRowOperandOffset + half * kPanelBytes, slice),
                                 Operand::at(stage + 2 * consumer * kPanelBytes, slice));
        }
        cute::warpgroup_commit_batch();

        // All of this is hidden behind the wgmmas.
        const float2 x = reinterpret_cast<const float2*>(&stages.shared.row_scales[slot][own_quad()])[half];
        const float2 w = reinterpret_cast<const float2*>(stages.shared.panel_scales[slot])[consumer];
        float scales[4] = {x.x * w.x, x.y * w.x, x.x * w.y, x.y * w.y};
        pin<4>(scales);
        if (half == kHalves - 1 && more) stages.wait();

        cute::warpgroup_wait<0>();
        pin<kSumsPerHalf>(fresh);
        if (half == kHalves - 1) stages.release(more);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSumsPerHalf; ++i) {
          float& sum = sums[half * kSumsPerHalf + i];
          sum = fmaf(fresh[i], scales[i / (kSumsPerHalf / 2) * 2 + i / 2 % 2], sum);
        }
      }
    }
  }
};

}  // namespace jax_cutlass::sm90
