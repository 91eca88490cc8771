// Decides which rows and channels each block works on. A first launch takes prefix sums of the groups' rows and tiles,
// so that finding a tile takes a few loads, however many groups there are.
#pragma once

#include "kernels/common/rasterize.cuh"
#include "kernels/tiled/variants.cuh"

namespace jax_cutlass::tiled {

// There is an entry for each of `groups.sizes`, and one for the rows after them. Each array has the start of every
// entry, then the end of the last.
struct Edges {
  Groups groups;
  int* rows;
  int* row_tiles;

  CUTLASS_HOST_DEVICE int entries() const { return groups.num_sizes + 1; }

  CUTLASS_DEVICE int group_of(int entry) const { return groups.group_of(entry, value_or(groups.offset, 0)); }

  // Returns the rows of a local group, as `[x, y)`.
  CUTLASS_DEVICE int2 rows_of(int group) const {
    const int64_t entry = int64_t{group} + value_or(groups.offset, 0);
    return entry >= 0 && entry < groups.num_sizes ? int2{__ldg(rows + entry), __ldg(rows + entry + 1)} : int2{};
  }

  template <bool kWaits = false>
  CUTLASS_DEVICE unsigned count_tiles(int strips) const {
    return load_operand<kWaits>(row_tiles + entries()) * strips;
  }

  // A whole warp searches, 32 ways at a time. `entry` is the last tile's, or -1, and becomes this one's.
  template <bool kWaits = false>
  CUTLASS_DEVICE Tile find_tile(unsigned id, unsigned strips, int tokens, int& entry) const {
    const int row_tile = id / strips;
    const auto count_begun = [&](unsigned length, unsigned step) {
      const unsigned probe = threadIdx.x % 32 * step;
      return __popc(
          __ballot_sync(kAllLanes, probe < length && load_operand<kWaits>(row_tiles + entry + probe) <= row_tile));
    };
    if (const int begun = entry < 0 ? 32 : count_begun(entries() - entry, 1); begun < 32) {
      entry += begun - 1;
    } else {
      entry = 0;
      for (unsigned length = entries(); length > 1;) {
        const unsigned step = ceil_div(length, 32u), skipped = (count_begun(length, step) - 1) * step;
        entry += skipped;
        length = min(step, length - skipped);
      }
    }
    const int begin = load_operand<kWaits>(rows + entry), size = load_operand<kWaits>(rows + entry + 1) - begin;
    const TileIndex index =
        rasterize(id - load_operand<kWaits>(row_tiles + entry) * strips, ceil_div(size, tokens), strips);
    return {group_of(entry), begin + index.row * tokens, min(tokens, size - index.row * tokens), index.column};
  }
};

// Fills `scratch`. Tiles are `tokens` tall, and are left out for 0. The rows in no group have some if
// `covers_all_rows`. That leaves most of the card idle, so the same launch zeroes the float32 array `cleared`.
Edges find_edges(Stream stream, const Groups& groups, const Tensor& scratch, int tokens, bool covers_all_rows,
                 const Tensor& cleared = {});

// Returns the size of the grid for up to `tiles` tiles that are `tokens` tall.
int count_blocks(Stream stream, int64_t tiles, int tokens);

}  // namespace jax_cutlass::tiled
