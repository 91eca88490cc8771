// The geometry of the persistent kernel.
//
// The output's columns lie on wgmma's M side and its rows on the N side, whose length is free. So a tile is only as
// tall as the rows that its group has left, to a multiple of 32, and ragged groups waste little.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/grouped.h"

namespace jax_cutlass::sm90 {

constexpr int kClusterSize = 2;
constexpr int kConsumers = 2;  // Warpgroups that multiply, in each block
constexpr int kWarpgroup = 128;
constexpr int kCopyWarps = 2;  // The block's first. The next one issues the TMA loads.
constexpr int kLoaderWarps = kCopyWarps + 1;

constexpr int kTileSide = 256;  // Of a cluster's tile
constexpr int kRowUnit = 32;    // A tile's height is computed in these
constexpr int kMaxRowUnits = kTileSide / kRowUnit;

// Shared memory holds 128-byte lines under the 128-byte swizzle. An operand is made of panels of 64 x 64 elements.
constexpr int kLineBytes = 128;
constexpr int kPanel = 64;
constexpr int kPanelBytes = kPanel * kLineBytes;

// A stage is one panel deep along k, and one wgmma takes a slice of it.
constexpr int kSlice = 16;
constexpr int kSlicesPerStep = kPanel / kSlice;

// The epilogue reads and writes memory in pieces of 32 lines.
constexpr int kPieceRows = 32;
constexpr int kPieceBytes = kPieceRows * kLineBytes;

// The offset of a line's 16-byte `chunk`.
CUTLASS_DEVICE int swizzled(int line, int chunk) { return line * kLineBytes + ((chunk ^ line % 8) << 4); }

// A cluster's unit of work.
struct alignas(16) Tile {
  int group;  // -1 for rows that are in no group
  int first_row;
  int rows;  // 0 when no work is left
  int first_column;
  int slices;          // Along k
  int k_begin, k_end;  // The work rows that a weight gradient sums over. A product's `k_begin` is its first step.
  int matrix;          // Of the output

  CUTLASS_DEVICE int steps() const { return ceil_div(slices, kSlicesPerStep); }
  CUTLASS_DEVICE int row_units() const { return unsigned(rows + kRowUnit - 1) / kRowUnit; }
};

// One block's share of a tile. Each stage holds `kColumnPanels` panels of the operand that spans the columns, then
// those of the one that spans the rows. The operand with four panels is the same in both blocks, and is multicast.
template <TileLayout kLayout>
struct BlockTile : Tile {
  static constexpr bool kWide = kLayout == TileLayout::kWide;
  static constexpr int kPanelsPerConsumer = kWide ? 2 : 1;
  static constexpr int kColumnPanels = kConsumers * kPanelsPerConsumer;
  static constexpr int kMaxHeight = kTileSide / kPanelsPerConsumer;
  static constexpr int kHeightPerUnit = kRowUnit / kPanelsPerConsumer;
  static constexpr int kRowOperandOffset = kColumnPanels * kPanelBytes;

  int rank;  // Of this block in its cluster

  // The rows that this block multiplies, and how many of them belong to the tile.
  CUTLASS_DEVICE int height() const { return row_units() * kHeightPerUnit; }
  CUTLASS_DEVICE int own_first_row() const { return first_row + (kWide ? rank * height() : 0); }
  CUTLASS_DEVICE int own_rows() const { return kWide ? min(max(rows - rank * height(), 0), height()) : rows; }

  // Where a column panel starts. Tall blocks alternate, so that both save time on a tile that the last column cuts.
  CUTLASS_DEVICE int column(int panel) const { return first_column + kPanel * (kWide ? panel : 2 * panel + rank); }

  // The same for a gated product, in which each consumer has a panel of gates and the matching panel of the up half.
  CUTLASS_DEVICE int gated_column(int panel) const { return first_column + kPanel * (panel / 2); }

  // A consumer's accumulators, in patches of 32 rows and one panel, panels first.
  CUTLASS_DEVICE int patches() const { return unsigned(height() + kPieceRows - 1) / kPieceRows * kPanelsPerConsumer; }
};

using WideTile = BlockTile<TileLayout::kWide>;

}  // namespace jax_cutlass::sm90
