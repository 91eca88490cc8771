// This is the `mma.sync` streamer, the small-M grouped GEMM for every card. However k is divided, the parts are float32
// and are added in the order of k.
#pragma once

#include "kernels/streamer/epilogue.cuh"
#include "kernels/streamer/mainloop.cuh"
#include "kernels/streamer/stream_k.cuh"

namespace jax_cutlass::streamer {

// A shape is a row of the table of variants, with a recipe, as a type.
template <Variant V, class R>
struct Shape {
  using Recipe = R;
  using Params = streamer::Params;
  static constexpr Order kOrder = V.order();
  static constexpr int kTokens = V.tokens, kChannels = V.channels, kDepth = V.depth, kStages = V.stages;
  static constexpr int kChannelWarps = V.channel_warps, kDepthWarps = V.depth_warps, kVector = V.vector;
  static constexpr int kThreads = V.threads(), kResidentBlocks = V.resident_blocks();
  static constexpr bool kHasStreamK = V.has_stream_k, kReadsWeightsOnce = true, kTakesTransposedLayers = true,
                        kHasFp8Mma = false, kWaits = true;
  static constexpr int kTokenWarps = 1, kTokenBlockStep = 1;
  // These give a warp's share of a stage, in MMAs along the channels and the tokens.
  static constexpr int kChannelBlocks = kChannels / kChannelWarps / 16, kTokenBlocks = kTokens / 8;
  static constexpr int kWarpDepth = kDepth / kDepthWarps;

  // These return where this warp's share starts.
  static CUTLASS_DEVICE int warp_channel() { return threadIdx.x / 32 % kChannelWarps * kChannelBlocks * 16; }
  static CUTLASS_DEVICE int warp_token() { return 0; }
  static CUTLASS_DEVICE int depth_warp() { return threadIdx.x / 32 / kChannelWarps; }
  static CUTLASS_DEVICE int warp_k() { return depth_warp() * kWarpDepth; }

  static_assert(kTokens % 8 == 0 && kTokens <= kMaxTokens, "tokens must be a multiple of 8, up to kMaxTokens");
  static_assert(cute::has_single_bit(kChannels) && kChannels <= kMaxChannels,
                "channels must be a power of two, up to kMaxChannels");
  static_assert(cute::has_single_bit(kDepth), "depth must be a power of two, for the swizzle");
  static_assert(kChannels % (16 * kChannelWarps) == 0, "each warp needs a multiple of 16 channels: one MMA's height");
  static_assert(kDepth * R::kWords % (32 * kDepthWarps) == 0,
                "each warp needs a multiple of 32 words of depth: one ldmatrix of x");
  static_assert(kStages >= 2, "a ring needs one stage to multiply and at least one to load");
  static_assert(kVector == 8 || kVector == 1, "a load is 8 words, or 1");
};

// Under split-K, each block of the cluster adds up a share of the tile, straight from the others' shared memory.
template <int Pitch, class Epilogue>
CUTLASS_DEVICE void write_from_cluster(const Params& p, const Tile& tile, int channels, const Epilogue& epilogue,
                                       const float* accumulators) {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  epilogue.write(p, tile, channels, __clusterRelativeBlockRank(), p.split.divisor, [&](int token, int channel) {
    float parts[kMaxSplit], sum = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int rank = 0; rank < kMaxSplit; ++rank) {
      const float* own = accumulators + token * Pitch + channel;
      parts[rank] = rank < p.split.divisor ? *static_cast<const float*>(__cluster_map_shared_rank(own, rank)) : 0.f;
    }
    CUTLASS_PRAGMA_UNROLL
    for (float part : parts) sum += part;
    return sum;
  });
  // A block's shared memory must outlive the others' reads of it.
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
#else
  __trap();  // The launcher refuses a split here.
#endif
}

template <class Element, class Shape, class Operands>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    stream_weights(const __grid_constant__ typename Shape::Params p) {
  using Loop = Mainloop<Shape, Operands>;
  extern __shared__ __align__(128) char ring[];
  __shared__ Epilogue<Element, Shape::kTokens, Shape::kChannels, Shape::Recipe::kIsQuantized> epilogue;

  // 1. Find this block's first tile and its range of k. The blocks after `tile_blocks` only fill rows.
  const int block = blockIdx.x;
  KRange range = split_range(p, block);
  Tile tile = EqualTiles(p)[range.tile];
  if (!p.is_simple || p.partials) {
    if (!p.starts_early || block >= p.tile_blocks) pdl_wait(p.next_overlaps);
    const TileMapOf<Shape> tiles(p, Shape::kTokens);
    if (block >= p.tile_blocks) {
      return fill_other_rows<Element>(p, tiles, block - p.tile_blocks, gridDim.x - p.tile_blocks, Shape::kThreads / 32);
    }
    if (p.partials) range = StreamRuns(p, tiles.count()).first_range(block);
    if (range.tile >= tiles.count()) return pdl_wait(p.next_overlaps);
    tile = tiles[range.tile];
  }
  for (;;) {
    // 2. Start the loads, fetch the epilogue's terms behind them, and run the main loop.
    const auto source = source_of(p, tile);
    Loop loop(p, source, range, ring);
    epilogue.prepare(source.p, source.tile, Shape::kChannels, Shape::kThreads);
    const float* accumulators = loop.run();

    // 3. Write the tile, if this block or its cluster has all of k.
    if (p.split.divisor > 1)
      return write_from_cluster<Loop::kAccumulatorPitch>(p, tile, Shape::kChannels, epilogue, accumulators);

    __syncthreads();
    const auto sum = [&](int token, int channel) { return accumulators[token * Loop::kAccumulatorPitch + channel]; };
    const bool is_whole = !Shape::kHasStreamK || range.end - range.begin == p.steps;
    if (is_whole) epilogue.write(p, tile, Shape::kChannels, 0, 1, sum);
    if (!Shape::kHasStreamK || !p.partials) return;

    // 4. Under stream-K, leave a shared tile's part in scratch memory, and go on to the next range. The map is made
    // again, so that it holds no registers in the main loop.
    const TileMap tiles(p, Shape::kTokens);
    if (!is_whole)
      store_partial<Shape>(p, StreamRuns(p, tiles.count()).slot(block, range.tile), tile.rows, accumulators);
    range = StreamRuns(p, tiles.count()).next_range(block, range);
    if (range.tile >= tiles.count()) return;
    tile = tiles[range.tile];
    __syncthreads();
  }
}

}  // namespace jax_cutlass::streamer
