// In the wgmma streamer's stream-K, blocks take whole tiles while there is one for each, and share the rest's steps:
//
//   last wave   |-----0-----|-----1-----|-----2-----|
//   blocks      |   0    |   1    |   2    |   3    |
//
// A block starts with the range that does not end a tile, if it has one, and leaves those accumulators in scratch
// memory. The range that ends a tile comes last, and adds the others' accumulators to its own. So a block waits only
// for earlier blocks, which a card starts first, and for work that they do before anything else: they need not all be
// resident at once.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/arch/warpgroup.cuh"
#include "kernels/streamer/schedule.cuh"

namespace jax_cutlass::streamer {

template <class Shape>
class LastWave {
  // Passing accumulators on takes about as long as a multiprocessor needs for so many weights.
  static constexpr int kFewestSaved = ceil_div(96 * 1024, Shape::kChannels* Shape::kDepth* Shape::kResidentBlocks);

 public:
  // One block fetches a tile's parts in turn, each in about the time of `2 * tokens / depth` steps. Shorter runs would
  // cost it more than they save.
  static int shortest_run(int steps) {
    constexpr int kMostParts = 12;
    return std::max<int>(steps / kMostParts + 1, std::sqrt(2.0 * steps * Shape::kTokens / Shape::kDepth));
  }

  CUTLASS_DEVICE LastWave(const Params& p, int tiles) : steps_(p.steps) {
    const int rest = unsigned(tiles) % p.tile_blocks;
    first_tile_ = tiles - rest;
    length_ = max(unsigned(rest * steps_ + p.tile_blocks - 1) / p.tile_blocks, p.shortest_run);
    if (length_ + kFewestSaved > steps_) length_ = steps_;
    begin_ = min(blockIdx.x * length_, rest * steps_);
    end_ = min(begin_ + length_, rest * steps_);
  }

  static CUTLASS_DEVICE KRange first_range(const Params& p, int tiles) {
    const LastWave wave(p, tiles);
    const int tile = unsigned(wave.end_) / p.steps, start = tile * p.steps;
    if (wave.end_ == start) return in_wave(p, tiles, 0);
    return {wave.first_tile_ + tile, max(wave.begin_ - start, 0), wave.end_ - start};
  }

  static CUTLASS_DEVICE KRange next_range(const Params& p, int tiles, const KRange& last) {
    if (last.tile < tiles - int(unsigned(tiles) % p.tile_blocks)) {
      return in_wave(p, tiles, last.tile - blockIdx.x + p.tile_blocks);
    }
    return last.end < p.steps ? in_wave(p, tiles, 0) : KRange{.tile = tiles};
  }

  // Returns the first of the blocks that have a range of `tile`.
  CUTLASS_DEVICE int first_block(int tile) const { return unsigned((tile - first_tile_) * steps_) / length_; }

 private:
  // Returns this block's range in the wave that starts at tile `first`.
  static CUTLASS_DEVICE KRange in_wave(const Params& p, int tiles, int first) {
    if (blockIdx.x >= p.tile_blocks) return {.tile = tiles};
    if (first + p.tile_blocks <= tiles) return {first + int(blockIdx.x), 0, p.steps};
    const LastWave wave(p, tiles);
    const int tile = unsigned(wave.begin_) / p.steps, start = tile * p.steps;
    return {start + p.steps <= wave.end_ ? wave.first_tile_ + tile : tiles, wave.begin_ - start, p.steps};
  }

  int steps_, first_tile_, length_, begin_, end_;
};

// Passes a warp's accumulators to the same warp of another block, as they lie in its registers.
//
// Nothing clears the scratch memory first. So a flag is a random 64-bit `mark`, which its reader erases again.
template <class Shape>
class PartialSums {
  static constexpr int kFours = Shape::kAccumulators / 4, kBlockFours = 2 * kFours * Shape::kThreads;

 public:
  CUTLASS_DEVICE PartialSums(const Params& p, uint64_t mark, int rows) : data_(p.partials), mark_(mark), rows_(rows) {}

  CUTLASS_DEVICE void leave(const float (&accumulators)[Shape::kAccumulators]) const {
    float4* own = fours(blockIdx.x) + threadIdx.x;
    for_each_four([&](int i) {
      __stcg(own + i * Shape::kThreads,
             {accumulators[4 * i], accumulators[4 * i + 1], accumulators[4 * i + 2], accumulators[4 * i + 3]});
    });
    __syncwarp();
    if (sm90::lane() == 0) ptx::store_release(flag(blockIdx.x), mark_);
    __syncwarp();
  }

  // Adds the accumulators of the blocks from `first` up to this one.
  CUTLASS_DEVICE void collect(int first, float (&accumulators)[Shape::kAccumulators]) const {
    const int own = first + sm90::lane();
    while (__any_sync(kAllLanes, own < blockIdx.x && ptx::load_acquire(flag(own)) != mark_)) __nanosleep(20);
    if (own < blockIdx.x) *flag(own) = ~mark_;
    __syncwarp();
    constexpr int kAtOnce = cute::max(1, 8 / kFours);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = first; block < blockIdx.x; block += kAtOnce) {
      const float4* from = fours(block) + threadIdx.x;
      for_each_four([&](int i) {
        CUTLASS_PRAGMA_UNROLL
        for (int later = 0; later < kAtOnce; ++later) {
          const bool exists = later == 0 || block + later < blockIdx.x;
          const float4 part = exists ? __ldcg(from + later * kBlockFours + i * Shape::kThreads) : float4{};
          accumulators[4 * i] += part.x, accumulators[4 * i + 1] += part.y, accumulators[4 * i + 2] += part.z,
              accumulators[4 * i + 3] += part.w;
        }
      });
    }
  }

 private:
  // Calls `function` for each four accumulators, but leaves out runs of 32 rows that the tile lacks.
  template <class Function>
  CUTLASS_DEVICE void for_each_four(Function function) const {
    constexpr int kStrips = Shape::kWarpStrips;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kFours / kStrips; ++i) {
      if (Shape::kIsSwapped && i > 0 && i % 4 == 0 && 8 * i >= rows_) break;
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) function(strip * (kFours / kStrips) + i);
    }
  }

  // A block's accumulators fill half of its scratch, and its flags follow.
  CUTLASS_DEVICE float4* fours(int block) const {
    return reinterpret_cast<float4*>(data_) + int64_t{block} * kBlockFours;
  }
  CUTLASS_DEVICE uint64_t* flag(int block) const {
    return reinterpret_cast<uint64_t*>(fours(block) + kBlockFours / 2) + threadIdx.x / 32;
  }

  float* data_;
  uint64_t mark_;
  int rows_;
};

}  // namespace jax_cutlass::streamer
