// Decides which rows, channels and range of k each block works on.
//
// A tile is up to `tokens` rows of one group by one strip of channels, and takes one step per stage of k. Tiles are
// numbered by group, then strip, then rows, so that tiles which read the same weights run side by side and share them
// through L2. An empty group has no tile. Laid end to end, the tiles' steps are dealt to blocks in one of two ways:
//
//   tiles       |-----0-----|-----1-----|-----2-----|
//   split-K     |  0  |  1  |  2  |  3  |  4  |  5  |   the blocks of a cluster share a tile; split = 1 is a tile each
//   stream-K    |   0    |   1    |   2    |   3    |   even runs, whatever the number of tiles
//
// The wgmma streamer has a stream-K of its own, in wgmma/last_wave.cuh.
#pragma once

#include <cutlass/fast_math.h>

#include <cstdint>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/mma/params.cuh"
#include "kernels/streamer/variants.h"

namespace jax_cutlass::streamer {

struct Params : mma::Params {
  int steps;              // A tile takes so many steps along k.
  const int* row_groups;  // See `Plan`.

  // The host prepares these divisions, since they stand between the start of a block and its first load.
  cutlass::FastDivmod strips;           // There are so many tiles along n.
  cutlass::FastDivmod equal_row_tiles;  // If the groups are equal, each has so many tiles along m.
  int equal_rows, equal_height;

  // The grid is `tile_blocks` that multiply, then those that fill the rows which no tile writes.
  int tile_blocks;
  bool may_miss_rows;
  cutlass::FastDivmod split;
  float* partials;
  int shortest_run;    // See `LastWave`.
  bool starts_early;   // If so, the first weights are loaded before the PDL wait.
  bool next_overlaps;  // See `Stream`.
  bool is_simple;      // If so, the groups are equal, with no rows to fill and no kernel to wait for.
  int first_strip;     // See `Plan::first_column`.
  bool awaits_groups;  // If so, `row_groups` come from the kernel ahead.
};

// Returns the height of a group's tiles. A tall tile's time follows its rows down to a floor, so even tiles beat full
// ones.
CUTLASS_HOST_DEVICE int tile_height(int rows, int tokens) {
  return tokens >= 64 && rows > tokens ? ceil_div(rows, 16 * ceil_div(rows, tokens)) * 16 : tokens;
}

CUTLASS_DEVICE Tile tile_of(int group, int first_row, int rows, int height, int row_tile, int strip) {
  return {group, first_row + row_tile * height, min(height, rows - row_tile * height), strip};
}

// Finds the tiles of equal groups. A `TileMap` does too, but each of its branches would miss the instruction cache,
// ahead of a short kernel's first load.
class EqualTiles {
 public:
  CUTLASS_DEVICE explicit EqualTiles(const Params& p) : p_(p) {}

  CUTLASS_DEVICE int count() const { return p_.groups.num_local * p_.equal_row_tiles.divisor * p_.strips.divisor; }

  CUTLASS_DEVICE Tile operator[](int index) const {
    int row_tile, strip;
    const int group = p_.strips.divmod(strip, p_.equal_row_tiles.divmod(row_tile, index));
    return tile_of(group, group * p_.equal_rows, p_.equal_rows, p_.equal_height, row_tile, strip);
  }

 private:
  const Params& p_;
};

// Finds tiles from the group sizes, which only the device knows. A warp works this out by itself, with all its
// lanes, so there is no setup kernel and no barrier. A lane keeps the totals of one run of consecutive groups.
// With `row_groups` it keeps one row's group, and the tiles up to and with that row's. If it `defers`
// those groups, every row has tiles, whose group is 0 for now.
class TileMap {
 public:
  CUTLASS_DEVICE TileMap(const Params& p, int tokens, bool defers = false) : p_(p), groups_(p.groups), tokens_(tokens) {
    if (p.row_groups) {
      const int row = threadIdx.x % 32;
      row_group_ = row >= groups_.rows ? -1 : defers ? 0 : p.row_groups[row];
      const unsigned rows = __ballot_sync(kAllLanes, in_range(row_group_, groups_.num_local));
      run_row_tile_ = __popc(rows << (31 - row));
      count_ = __popc(rows) * p.strips.divisor;
      return;
    }
    if (!groups_.sizes) {
      end_row_ = groups_.rows;
      count_ = EqualTiles(p).count();
      return;
    }
    const int lane = threadIdx.x % 32;
    offset_ = value_or(groups_.offset, 0);
    run_ = ceil_div(groups_.num_sizes, 32);
    const int begin = lane * run_, end = min(begin + run_, groups_.num_sizes);

    int rows = 0;
#pragma unroll 4
    for (int i = begin; i < end; ++i) rows += size(i, rows);
    run_row_ = sum_below(rows);

    int row = run_row_, row_tiles = 0, first_row = groups_.rows;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = begin; i < end; ++i) {
      const int rows = size(i, row);
      if (is_local(i)) {
        row_tiles += ceil_div(rows, tokens);
        first_row = min(first_row, row);
        end_row_ = row + rows;
      }
      row += rows;
    }
    run_row_tile_ = sum_below(row_tiles);
    count_ = __shfl_sync(kAllLanes, run_row_tile_ + row_tiles, 31) * p.strips.divisor;
    end_row_ = __reduce_max_sync(kAllLanes, end_row_);
    first_row_ = min(__reduce_min_sync(kAllLanes, first_row), end_row_);
  }

  CUTLASS_DEVICE int count() const { return count_; }

  // The rows outside [first_row, end_row) are in no group.
  CUTLASS_DEVICE int first_row() const { return first_row_; }
  CUTLASS_DEVICE int end_row() const { return end_row_; }

  // The index must be less than `count()`.
  CUTLASS_DEVICE Tile operator[](int index) const {
    if (p_.row_groups) {
      int strip;
      const int row = __popc(__ballot_sync(kAllLanes, run_row_tile_ <= p_.strips.divmod(strip, index)));
      return {__shfl_sync(kAllLanes, row_group_, row), row, 1, strip};
    }
    if (!groups_.sizes) return EqualTiles(p_)[index];
    const int target = p_.strips.div(index);
    const int lane = __popc(__ballot_sync(kAllLanes, run_row_tile_ <= target)) - 1;
    int row = __shfl_sync(kAllLanes, run_row_, lane), row_tile = __shfl_sync(kAllLanes, run_row_tile_, lane);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = lane * run_;; ++i) {
      const int rows = size(i, row), row_tiles = is_local(i) ? ceil_div(rows, tokens_) : 0;
      if (target < row_tile + row_tiles) {
        const unsigned in_group = index - row_tile * p_.strips.divisor;
        return tile_of(i - offset_, row, rows, tile_height(rows, tokens_), in_group % row_tiles, in_group / row_tiles);
      }
      row += rows;
      row_tile += row_tiles;
    }
  }

 private:
  // Returns the size of group `i` if it starts at `row`. It is never negative, and is cut off at m.
  CUTLASS_DEVICE int size(int i, int row) const { return max(0, min(groups_.sizes[i], groups_.rows - row)); }

  CUTLASS_DEVICE bool is_local(int i) const { return i >= offset_ && int64_t{i} - offset_ < groups_.num_local; }

  // Returns the sum of `value` over the lanes below this one, cut off at the number of rows.
  CUTLASS_DEVICE int sum_below(int value) const {
    const int below = __shfl_up_sync(kAllLanes, saturating_prefix_sum(value, groups_.rows), 1);
    return threadIdx.x % 32 == 0 ? 0 : below;
  }

  const Params& p_;
  const Groups& groups_;
  int tokens_;
  int count_ = 0, first_row_ = 0, end_row_ = 0;
  int offset_ = 0, run_ = 0, run_row_ = 0, run_row_tile_ = 0, row_group_ = 0;
};

// This is the steps [begin, end) of one tile. A block is done when its range's tile is past the last.
struct KRange {
  int tile;
  int begin;
  int end;
};

// Deals the steps out for stream-K. The runs are equally long, except that the last ones may be short or empty.
class StreamRuns {
 public:
  CUTLASS_DEVICE StreamRuns(const Params& p, int tiles)
      : steps_(p.steps), tiles_(tiles), length_(max(1, ceil_div(tiles * p.steps, p.tile_blocks))) {}

  CUTLASS_DEVICE int begin(int block) const { return min(block * length_, tiles_ * steps_); }
  CUTLASS_DEVICE int end(int block) const { return begin(block + 1); }

  CUTLASS_DEVICE KRange first_range(int block) const { return range_at(block, begin(block)); }
  CUTLASS_DEVICE KRange next_range(int block, const KRange& last) const {
    return range_at(block, last.tile * steps_ + last.end);
  }

  // These return the first and last blocks that have a range of `tile`.
  CUTLASS_DEVICE int first_block(int tile) const { return tile * steps_ / length_; }
  CUTLASS_DEVICE int last_block(int tile) const { return (tile * steps_ + steps_ - 1) / length_; }

  // Returns where `block` leaves its part of a tile. Only the two ends of a run can be less than a tile.
  CUTLASS_DEVICE int slot(int block, int tile) const { return 2 * block + (tile * steps_ > begin(block)); }

 private:
  CUTLASS_DEVICE KRange range_at(int block, int position) const {
    if (position == end(block)) return {.tile = tiles_};
    const int tile = position / steps_, start = tile * steps_;
    return {tile, position - start, min(steps_, end(block) - start)};
  }

  int steps_, tiles_, length_;
};

CUTLASS_DEVICE KRange split_range(const Params& p, int block) {
  int rank;
  const int tile = p.split.divmod(rank, block);
  return {tile, p.split.div(rank * p.steps), p.split.div((rank + 1) * p.steps)};
}

}  // namespace jax_cutlass::streamer
