// FP8 weights against FP8 `x`, with a scale for each block of 128 along k, which is one stage.
//
// The tensor cores sum FP8 products with few bits. So each stage is summed apart, then scaled and added in float32:
// one consumer does that while the other multiplies. Those extra sums limit a block's tile to 112 rows. The 16 lines
// that this frees in a stage hold, for each panel and row, the product of the two scales.
#pragma once

#include "kernels/common/dequantize.cuh"
#include "kernels/sm90/weights16.cuh"

namespace jax_cutlass::sm90 {

// `kAnyTypes`: whether an operand may be e5m2.
template <bool kAnyTypes>
struct WeightsFp8 {
  static constexpr bool kMayBeTall = false;
  static constexpr int kRowUnits = 7;
  static constexpr int kMaxHeight = kRowUnits * WideTile::kHeightPerUnit;

  Weights16 values;
  BlockScales w_scales[2], x_scales;
  int columns;
  bool w_is_e5m2, x_is_e5m2;

  WeightsFp8(const Factors& factors, int columns, bool gated)
      : values(factors, columns, gated),
        x_scales(BlockScales::of_x(factors.quantization)),
        columns(columns),
        w_is_e5m2(factors.w.dtype == DType::kFloat8E5M2),
        x_is_e5m2(factors.x.dtype == DType::kFloat8E5M2) {
    const Tensor* scales = factors.quantization.w_scales;
    const bool joined = gated && !factors.second_w;
    require(factors.transpose_w, "FP8 weights must have k last");
    require(kAnyTypes || !(w_is_e5m2 || x_is_e5m2), "this product takes no e5m2");
    require(!joined || columns % kPanel == 0, "the halves of joined FP8 weights must be multiples of 64 wide");
    require(gated || !factors.second_w || factors.w.columns() % kFp8Block == 0, "parts along k must be whole blocks");
    w_scales[0] = BlockScales::of_blocks(scales[0], 0);
    w_scales[1] = joined ? BlockScales::of_blocks(scales[0], columns) : BlockScales::of_blocks(scales[1], 0);
  }

  // A panel's scales. Vector `4 * i + j` has those of the four rows from `16 * i` on whose sums lane `j` holds.
  static CUTLASS_DEVICE float4* scales_in(uint8_t* stage, int panel) {
    return reinterpret_cast<float4*>(stage + WideTile::kRowOperandOffset + kMaxHeight * kLineBytes) + 32 * panel;
  }

  class Feeder : public Weights16::Feeder {
   public:
    static constexpr int kRound = 3;  // Scales are fetched a round ahead, which must outlast a miss in L2.

    CUTLASS_DEVICE Feeder(const WeightsFp8& weights, const WideTile& tile, const IndexedRows& x, int part, int end_step)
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
      const int panel = lane() % 4, column = min(panel_column(tile, panel, weights.values.gated), weights.columns - 1);
      w_ = weights.w_scales[panel_source(panel, part, weights.values.gated)].of_row(column, tile.group);
      fetch(tile.k_begin);
    }

    CUTLASS_DEVICE void begin_round(int step) {
      current_ = next_;
      fetch(step + kRound);
    }

    CUTLASS_DEVICE void write(int in_round, uint8_t* stage) const {
      const float* x = current_.x[in_round];
      float w[WideTile::kColumnPanels];
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < 4; ++panel) w[panel] = __shfl_sync(kAllLanes, current_.w, 4 * in_round + panel);
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < 4; ++panel) {
        if (panel % 2 && !weights_.values.gated) continue;
        scales_in(stage, panel)[lane()] = {x[0] * w[panel], x[1] * w[panel], x[2] * w[panel], x[3] * w[panel]};
      }
      __syncwarp();
      ptx::compiler_fence();
    }

   private:
    // A round's scales: this lane's rows' at every step, and panel `lane % 4`'s at step `lane / 4`.
    struct Round {
      float x[kRound][4], w;
    };

    CUTLASS_DEVICE void fetch(int first_step) {
      if (first_step >= end_) return;
      const BlockScales& x_scales = weights_.x_scales;
      CUTLASS_PRAGMA_UNROLL
      for (int in_round = 0; in_round < kRound; ++in_round) {
        const int block = first_block_ + min(first_step + in_round, end_ - 1);
        const float* of_block = x_scales.data + int64_t(block) * x_scales.depth_stride;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) next_.x[in_round][i] = x_scales.data ? __ldg(of_block + x_[i]) : 1.f;
      }
      next_.w = weights_.w_scales[0].data ? __ldg(w_ + min(first_step + lane() / 4, end_ - 1)) : 1.f;
    }

    const WeightsFp8& weights_;
    const int end_, first_block_;
    uint32_t x_[4];
    const float* w_;
    Round current_, next_;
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
