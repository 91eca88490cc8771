// FP8 weights and `x`, with a scale for each block of 128 along k, which is one stage. Two main loops multiply them.
#pragma once

#include "kernels/common/dequantize.cuh"
#include "kernels/sm90/weights16.cuh"

namespace jax_cutlass::sm90 {

struct Fp8Factors {
  Weights16 values;
  BlockScales w_scales[2], x_scales;
  int columns;
  bool w_is_e5m2, x_is_e5m2;

  Fp8Factors(const Factors& factors, int columns, bool gated)
      : values(factors, columns, gated),
        x_scales(BlockScales::of_x(factors.quantization)),
        columns(columns),
        w_is_e5m2(factors.w.dtype == DType::kFloat8E5M2),
        x_is_e5m2(factors.x.dtype == DType::kFloat8E5M2) {
    const Tensor* scales = factors.quantization.w_scales;
    const bool joined = gated && !factors.second_w;
    require(factors.transpose_w, "FP8 weights must have k last");
    require(!joined || columns % kPanel == 0, "the halves of joined FP8 weights must be multiples of 64 wide");
    require(gated || !factors.second_w || factors.w.columns() % kFp8Block == 0, "parts along k must be whole blocks");
    w_scales[0] = BlockScales::of_blocks(scales[0], 0);
    w_scales[1] = joined ? BlockScales::of_blocks(scales[0], columns) : BlockScales::of_blocks(scales[1], 0);
  }
};

// Fetches scales ahead of their stages. A lane has those of the four rows that `Weights::line(lane, i)` names.
template <class Weights>
class Fp8Feeder : public Weights16::Feeder {
 public:
  static constexpr int kRound = 3;  // Scales are fetched a round ahead, which must outlast a miss in L2.

  CUTLASS_DEVICE Fp8Feeder(const Fp8Factors& weights, const WideTile& tile, const IndexedRows& x, int part,
                           int end_step)
      : Weights16::Feeder(weights.values, tile, x, part, end_step),
        weights_(weights),
        end_(end_step),
        first_block_(part * end_step) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = Weights::line(lane(), i);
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

 protected:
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

  const Fp8Factors& weights_;
  const int end_, first_block_;
  uint32_t x_[4];
  const float* w_;
  Round current_, next_;
};

}  // namespace jax_cutlass::sm90
