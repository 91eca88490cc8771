// Orders a group's tiles.
#pragma once

#include <cutlass/cutlass.h>

namespace jax_cutlass {

struct TileIndex {
  int row, column;
};

// A group's tiles go down a band of 8 rows, then across, so that the tiles in flight share operands in L2.
CUTLASS_DEVICE TileIndex rasterize(unsigned id, unsigned row_tiles, unsigned column_tiles) {
  constexpr unsigned kBand = 8;
  const unsigned first_row = id / (kBand * column_tiles) * kBand, in_band = id - first_row * column_tiles;
  const unsigned band_rows = min(kBand, row_tiles - first_row);
  return {int(first_row + in_band % band_rows), int(in_band / band_rows)};
}

}  // namespace jax_cutlass
