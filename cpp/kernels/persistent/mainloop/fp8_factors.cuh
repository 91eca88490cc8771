// Holds what the two W8A8 main loops share. Both factors have a scale for each block of 128 along k, which is one
// stage.
#pragma once

#include "kernels/formats/fp8.cuh"
#include "kernels/persistent/mainloop/weights16.cuh"

namespace jax_cutlass::persistent {

struct Fp8Factors {
  Weights16 values;
  BlockScales w_scales[2], x_scales;
  int columns;
  bool w_is_e5m2, x_is_e5m2;

  explicit Fp8Factors(const Product& product)
      : values(product, TileLayout::kWide),
        x_scales(BlockScales::of_x(product.x)),
        columns(product.columns()),
        w_is_e5m2(product.w.values.dtype == DType::kFloat8E5M2),
        x_is_e5m2(product.x.values.dtype == DType::kFloat8E5M2) {
    const bool joined = product.has_joined_halves();
    require(!joined || columns % kPanel == 0, "the halves of joined FP8 weights must be multiples of 64 wide");
    require(!product.w_rest || product.x.values.columns() % (2 * kFp8Block) == 0, "x needs whole blocks for each part");
    w_scales[0] = BlockScales::of_blocks(product.w, 0);
    w_scales[1] = BlockScales::of_blocks(product.w_rest ? product.w_rest : product.up_w(), product.first_up_channel());
  }

  // Returns the scales of a tile's `panel`, which follow each other along k.
  CUTLASS_DEVICE const float* panel_scales(const WideTile& tile, int panel, int part) const {
    const int column = min(panel_column(tile, panel, values.gated), columns - 1);
    return w_scales[panel_source(panel, part, values.gated)].of_row(column, tile.group);
  }
};

}  // namespace jax_cutlass::persistent
