// FP8 weights and `x`, with a scale for each block of 128 along k, which is one stage. Two main loops multiply them.
#pragma once

#include "kernels/formats/fp8.cuh"
#include "kernels/persistent/weights16.cuh"

namespace jax_cutlass::persistent {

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

  // Those of a tile's `panel`, along k.
  CUTLASS_DEVICE const float* panel_scales(const WideTile& tile, int panel, int part) const {
    const int column = min(panel_column(tile, panel, values.gated), columns - 1);
    return w_scales[panel_source(panel, part, values.gated)].of_row(column, tile.group);
  }
};

}  // namespace jax_cutlass::persistent
