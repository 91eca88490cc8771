// Numbers the tiles from `group_sizes`, on the device, and deals them out. One warp does this for its cluster.
#pragma once

#include <algorithm>
#include <climits>

#include "kernels/common/group_scan.cuh"
#include "kernels/common/rasterize.cuh"
#include "kernels/persistent/pipeline.cuh"

namespace jax_cutlass::persistent {

// Finds the tiles of a product, whose groups are runs of output rows. `find` takes ids in rising order. All but a
// group's last tile are multiples of `kGrain` tall.
template <int kGrain>
class RowGroupTiles {
 public:
  struct Params {
    Groups groups;
    int column_tiles, tile_columns, tile_rows;
    int slices;
    int splits, split_steps;  // These split k. Each split has a matrix of the output, and counts as more column tiles.
    bool covers_all_rows;     // If so, the rows in no group get tiles, which multiply nothing.
    bool last_column_is_quick;  // If so, its tiles are the last of their group's, to even out the end.

    // Each entry of the sizes, and the rows after the last, may end in a partial tile.
    int64_t max_tiles() const {
      return (groups.rows / tile_rows + int64_t(std::min(groups.num_sizes + 1, groups.rows))) * column_tiles * splits;
    }
  };

  CUTLASS_DEVICE explicit RowGroupTiles(const Params& params)
      : params_(params), offset_(value_or(params.groups.offset, 0)) {}

  CUTLASS_DEVICE Tile find(unsigned id) {
    const unsigned across = params_.column_tiles * params_.splits, row_tile = id / across;
    unsigned holders;
    while (!(holders = __ballot_sync(kAllLanes, row_tile < row_tiles_end_))) {
      if (scan_.at_last_window(params_.groups)) return {};
      advance();
    }
    auto from_holder = [holder = __ffs(holders) - 1](int value) { return __shfl_sync(kAllLanes, value, holder); };
    const int group = from_holder(scan_.local_group(params_.groups, offset_));
    const int begin = from_holder(scan_.begin), rows = from_holder(scan_.end) - begin;
    const unsigned row_tiles = ceil_div(rows, params_.tile_rows);
    const unsigned first_id = (from_holder(row_tiles_end_) - row_tiles) * across;
    const unsigned slow_columns = across - params_.last_column_is_quick;
    const int quick = id - first_id - row_tiles * slow_columns;
    const TileIndex index =
        quick < 0 ? rasterize(id - first_id, row_tiles, slow_columns) : TileIndex{quick, int(slow_columns)};
    const int split = index.column / params_.column_tiles, first_step = split * params_.split_steps;
    const int slices = min(params_.slices - first_step * kSlicesPerStep, params_.split_steps * kSlicesPerStep);

    // The group's rows are spread evenly over its tiles: a short tile would wait for its weights.
    const unsigned units = ceil_div(rows, kGrain), each = units / row_tiles;
    const int taller_tiles = units % row_tiles;
    const int first_row = kGrain * (index.row * each + min(index.row, taller_tiles));
    return {.group = group,
            .first_row = begin + first_row,
            .rows = min(int(kGrain * (each + (index.row < taller_tiles))), rows - first_row),
            .first_column = index.column % params_.column_tiles * params_.tile_columns,
            .slices = group < 0 ? 0 : max(slices, 0),
            .k_begin = first_step,
            .matrix = split};
  }

 private:
  CUTLASS_DEVICE void advance() {
    scan_.advance(params_.groups);
    const bool has_tiles = params_.covers_all_rows || scan_.local_group(params_.groups, offset_) >= 0;
    const unsigned row_tiles = has_tiles ? ceil_div(scan_.end - scan_.begin, params_.tile_rows) : 0;
    row_tiles_end_ = __shfl_sync(kAllLanes, row_tiles_end_, 31) + saturating_prefix_sum(row_tiles, INT_MAX);
  }

  const Params& params_;
  const int offset_;
  GroupScan scan_;
  unsigned row_tiles_end_ = 0;  // This counts the row tiles of all entries up to this lane's.
};

// Finds the tiles of a weight gradient, whose groups are whole output matrices and runs along k.
class DepthGroupTiles {
 public:
  struct Params {
    Groups groups;
    int rows, row_tiles, column_tiles;

    int64_t max_tiles() const { return int64_t(groups.num_local) * row_tiles * column_tiles; }
  };

  CUTLASS_DEVICE explicit DepthGroupTiles(const Params& params)
      : params_(params), offset_(value_or(params.groups.offset, 0)) {}

  CUTLASS_DEVICE Tile find(unsigned id) {
    const unsigned per_group = params_.row_tiles * params_.column_tiles, group = id / per_group;
    if (group >= params_.groups.num_local) return {};
    int begin = 0, end = 0;
    if (const int64_t entry = int64_t(group) + offset_; entry >= 0 && entry < params_.groups.num_sizes) {
      while (entry >= scan_.first_entry + 32) scan_.advance(params_.groups);
      begin = __shfl_sync(kAllLanes, scan_.begin, entry % 32);
      end = __shfl_sync(kAllLanes, scan_.end, entry % 32);
    }
    const TileIndex index = rasterize(id - group * per_group, params_.row_tiles, params_.column_tiles);
    return {.group = int(group),
            .first_row = index.row * kTileSide,
            .rows = min(kTileSide, params_.rows - index.row * kTileSide),
            .first_column = index.column * kTileSide,
            .slices = ceil_div(end - begin, kSlice),
            .k_begin = begin,
            .k_end = end,
            .matrix = int(group)};
  }

 private:
  const Params& params_;
  const int offset_;
  GroupScan scan_;
};

// Sends each of this cluster's tiles to both blocks, then an empty one. The first tile is the cluster's own number.
// Later ones come from `counter`, which starts at 0, or without it by turns.
template <class Tiles>
CUTLASS_DEVICE void deal_tiles(Tiles tiles, unsigned* counter, SharedStorage& shared) {
  const unsigned clusters = gridDim.x / kClusterSize;
  unsigned id = blockIdx.x / kClusterSize;
  auto wait_until_begun = [&](uint32_t count) { shared.tile_empty[count % kTileSlots].wait(count / kTileSlots); };
  for (uint32_t count = 0;; ++count) {
    const Tile tile = tiles.find(id);
    if (count >= kTileSlots) wait_until_begun(count - kTileSlots);
    if (const int slot = count % kTileSlots, rank = lane(); rank < kClusterSize) {
      Barrier& full = shared.tile_full[slot];
      int4* words = reinterpret_cast<int4*>(&shared.tiles[slot]);
      full.arrive_expecting_in_block(rank, sizeof(Tile));
      ptx::store_to_block(words, {tile.group, tile.first_row, tile.rows, tile.first_column}, &full, rank);
      ptx::store_to_block(words + 1, {tile.slices, tile.k_begin, tile.k_end, tile.matrix}, &full, rank);
    }
    if (tile.rows == 0) return;

    if (counter) {
      // The later a tile is claimed, the more evenly the clusters finish. But the loader runs a whole ring of stages
      // ahead, and must not wait for the claim.
      if (tile.steps() >= 2 * kStages) wait_until_begun(count);
      id = __shfl_sync(kAllLanes, lane() == 0 ? clusters + atomicAdd(counter, 1) : 0, 0);
    } else {
      id += clusters;
    }
  }
}

}  // namespace jax_cutlass::persistent
