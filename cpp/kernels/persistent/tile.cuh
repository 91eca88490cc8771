// Defines the geometry of the persistent kernel.
//
// The kernel uses swap-AB: the output's columns lie on wgmma's M side and its rows on the N side, whose length is free.
// So a tile is only as tall as the rows that its group has left, to a multiple of 32 or 16, and ragged groups waste
// little.
//
// Shared memory holds an operand as panels of 64 lines, and a line is 128 bytes: 64 elements, or 128 in FP8. A stage is
// one line deep along k, and the main loop takes one step for each stage. A step is four slices, of one wgmma each.
//
//                <---------------- a step -------------->
//               | slice 0 | slice 1  | slice 2 | slice 3 |
//     panel 0   |  64 lines: a column of the output each |  }  consumer 0
//     panel 1   |                                        |  }
//     panel 2   |                                        |  }  consumer 1
//     panel 3   |                                        |  }
//               |----------------------------------------|
//     2 panels  |  128 lines: a row of the output each   |     both consumers
//
// That is a stage in the wide layout. In the tall one, each consumer has one panel of columns, and the rows have four.
// An operand whose memory is not k-major lies the other way: each of a panel's lines is one k.
#pragma once

#include "kernels/arch/warpgroup.cuh"
#include "kernels/persistent/persistent.h"

namespace jax_cutlass::persistent {

using namespace sm90;

constexpr int kClusterSize = 2;
constexpr int kConsumers = 2;  // So many warpgroups of each block multiply.
constexpr int kCopyWarps = 2;  // The block's first warps copy by `cp.async`, and the next one issues the TMA loads.
constexpr int kLoaderWarps = kCopyWarps + 1;

constexpr int kTileSide = 256;  // A cluster's tile has up to so many rows and columns.
constexpr int kRowUnit = 32;    // A tile's height is counted in units of so many rows.
constexpr int kMaxRowUnits = kTileSide / kRowUnit;

// A stage is one panel deep along k.
constexpr int kSlicesPerStep = kPanel / kSlice;

// The epilogue reads and writes memory in store tiles of 32 lines.
constexpr int kStoreTileRows = 32;
constexpr int kStoreTileBytes = kStoreTileRows * kLineBytes;

// A consumer thread has so many accumulators. Its panels take equal parts, of which a short tile uses the start.
constexpr int kAccumulators = kTileSide * kPanel / kWarpgroup;
using Accumulators = float[kAccumulators];

// A tile is a cluster's unit of work.
struct alignas(16) Tile {
  int group;  // This is -1 for rows that are in no group.
  int first_row;
  int rows;  // This is 0 when no work is left.
  int first_column;
  int slices;  // The tile is so many slices deep along k.
  int k_begin,
      k_end;   // A weight gradient adds up these work rows. A product's `k_begin` is its first step.
  int matrix;  // The tile belongs to this matrix of the output.

  CUTLASS_DEVICE int steps() const { return ceil_div(slices, kSlicesPerStep); }
  CUTLASS_DEVICE int row_units() const { return unsigned(rows + kRowUnit - 1) / kRowUnit; }
};

// This is one block's share of a tile. Each stage holds `kColumnPanels` panels of the operand that spans the columns,
// then those of the one that spans the rows. The operand with four panels is the same in both blocks, and is multicast.
template <TileLayout kLayout>
struct BlockTile : Tile {
  static constexpr bool kWide = kLayout == TileLayout::kWide;
  static constexpr int kPanelsPerConsumer = kWide ? 2 : 1;
  static constexpr int kColumnPanels = kConsumers * kPanelsPerConsumer;
  static constexpr int kMaxHeight = kTileSide / kPanelsPerConsumer;
  static constexpr int kHeightPerUnit = kRowUnit / kPanelsPerConsumer;
  static constexpr int kRowOperandOffset = kColumnPanels * kPanelBytes;

  int rank;  // This is the block's rank in its cluster.

  // These return the rows that this block loads, the fewest that it may multiply, and which of those belong to the
  // tile.
  CUTLASS_DEVICE int height() const { return row_units() * kHeightPerUnit; }
  CUTLASS_DEVICE int share() const { return unsigned(rows + kRowUnit / 2 - 1) / (kRowUnit / 2) * (kHeightPerUnit / 2); }
  CUTLASS_DEVICE int own_first_row() const { return first_row + (kWide ? rank * share() : 0); }
  CUTLASS_DEVICE int own_rows() const { return kWide ? min(max(rows - rank * share(), 0), share()) : rows; }

  // Returns where a column panel starts. Tall blocks alternate, so that both save time on a tile that the last column
  // cuts.
  CUTLASS_DEVICE int column(int panel) const { return first_column + kPanel * (kWide ? panel : 2 * panel + rank); }

  // Returns the same for a gated product, in which a panel of gates is followed by the matching one of the up half.
  CUTLASS_DEVICE int gated_column(int panel) const { return first_column + kPanel * (kWide ? panel / 2 : rank); }

  // Counts a consumer's accumulators in fragments of 32 rows and one panel, which are numbered panels first.
  CUTLASS_DEVICE int fragments() const {
    return unsigned(height() + kStoreTileRows - 1) / kStoreTileRows * kPanelsPerConsumer;
  }
};

using WideTile = BlockTile<TileLayout::kWide>;

// Calls `load(panel, multicast)` for this block's part of an operand of `kPanels` panels.
template <int kPanels, class Load>
CUTLASS_DEVICE void for_own_panels(int rank, Load load) {
  constexpr bool kShared = kPanels == 4;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2; ++i) load(kShared ? 2 * rank + i : i, kShared);
}

}  // namespace jax_cutlass::persistent
