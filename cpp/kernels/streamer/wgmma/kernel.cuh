// The streamer for quantized weights on Hopper. The block's last warp loads, and each warpgroup before it multiplies
// 64 channels by all the tile's tokens with wgmma, or 64 tokens by all its channels.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/arch/device.h"
#include "kernels/mma/write_rows.cuh"
#include "kernels/streamer/epilogue.cuh"
#include "kernels/streamer/stream_k.cuh"
#include "kernels/streamer/wgmma/fp8.cuh"
#include "kernels/streamer/wgmma/nibbles.cuh"
#include "kernels/streamer/wgmma/variants.h"

namespace jax_cutlass::streamer {

template <WgmmaVariant V, class NibbleCodec>
struct WgmmaShape {
  using Codec = NibbleCodec;
  static constexpr Pairing kPairing = V.pairing;
  static constexpr int kTokens = V.tokens, kChannels = V.channels, kDepth = V.depth,
                       kResidentBlocks = V.resident_blocks;
  // Whether the channels take wgmma's M side. A thread then needs a quarter of the tokens' FP8 scales, which for many
  // tokens is more than shared memory can deliver.
  static constexpr bool kIsSwapped = kPairing == Pairing::kNibbles || kTokens < 64;
  static constexpr int kThreads = (kIsSwapped ? kChannels : kTokens) / 16 * 32;  // Those that multiply
  static constexpr int kSums = kTokens * kChannels / kThreads;                   // Of each
  static constexpr int kChannelBlocks = 1, kTokenBlocks = kTokens / 8;
  static constexpr int kSumBytes = kTokens * sum_pitch(kChannels) * sizeof(float);
  static constexpr bool kIsPersistent = V.is_persistent, kHasStreamK = V.has_stream_k;

  static CUTLASS_DEVICE int warp_channel() { return threadIdx.x / 32 * 16; }

  static_assert(kIsPersistent || !kHasStreamK, "stream-K needs blocks that take several tiles");
  static_assert(kTokens % 16 == 0 && kTokens <= 128, "tokens must be a multiple of 16, up to 128");
  static_assert(kChannels == 64 || kChannels == 128 || kChannels == 256, "channels must be 64, 128 or 256");
};

template <class Shape>
struct WgmmaParams {
  using Weights = std::conditional_t<Shape::kPairing == Pairing::kNibbles,
                                     StreamedNibbles<Shape, typename Shape::Codec>, StreamedFp8<Shape>>;
  using Ring = RingCursor<Weights::kStageBytes>;

  CUtensorMap x_boxes;
  Weights weights;
  Params p;
  int stages;
  bool copies_tokens;
};

// Calls `function(tile, piece)` for each of this block's tiles.
template <class Shape, class Function>
CUTLASS_DEVICE void for_own_tiles(const Params& p, const TileMap& tiles, Function function) {
  using sm90::uniform;
  const int count = uniform(tiles.count());
  const bool streams = Shape::kHasStreamK && p.partials;
  Piece piece = streams ? StreamRuns(p, count).first_piece(blockIdx.x) : split_piece(p, blockIdx.x);
  CUTLASS_PRAGMA_NO_UNROLL
  while (piece = {uniform(piece.tile), uniform(piece.begin), uniform(piece.end)}, piece.tile < count) {
    const Tile tile = tiles[piece.tile];
    function(Tile{uniform(tile.group), uniform(tile.first_row), uniform(tile.rows), uniform(tile.strip)}, piece);
    if (!Shape::kIsPersistent || p.split.divisor > 1) return;
    piece =
        streams ? StreamRuns(p, count).next_piece(blockIdx.x, piece) : Piece{piece.tile + int(gridDim.x), 0, p.steps};
  }
}

template <class Shape>
CUTLASS_DEVICE void load_tile(const WgmmaParams<Shape>& params, const Tile& tile, const Piece& piece, bool is_early,
                              typename WgmmaParams<Shape>::Ring& ring) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  const typename Weights::Tokens tokens(params.p, params.x_boxes, tile, params.copies_tokens);
  const typename Weights::Loader weights(params.weights, params.p, tile, tokens);
  const int bytes = weights.box_bytes() + tokens.box_bytes();
  const auto load_weights = [&](int step, uint8_t* stage, Barrier& barrier) {
    barrier.arrive_expecting(bytes);
    weights.load_boxes(step, stage, barrier);
  };
  int early_end = piece.begin;
  if (is_early) {
    early_end = min(piece.begin + params.stages, piece.end);
    auto ahead = ring;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = piece.begin; step < early_end; ++step, ahead.advance()) {
      uint8_t* stage = ahead.acquire();
      if (cute::elect_one_sync()) load_weights(step, stage, ahead.barrier());
      __syncwarp();
    }
    take_turn();
  }
  CUTLASS_PRAGMA_NO_UNROLL
  for (int step = piece.begin; step < piece.end; ++step) {
    uint8_t* stage = ring.acquire();
    if (cute::elect_one_sync()) {
      if (step >= early_end) load_weights(step, stage, ring.barrier());
      tokens.load_boxes(step, stage, ring.barrier());
    }
    __syncwarp();
    weights.copy(step, stage);
    tokens.copy(step, stage);
    ring.commit();
  }
  // The cluster's two barriers in `write_tile` count this warp too.
  for (int i = 0; i < 2 && params.p.split.divisor > 1; ++i) {
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }
}

// Split-K: adds up the cluster's sums of this block's share of the rows, in place. Returns that share as `[x, y)`.
template <class Shape>
CUTLASS_DEVICE int2 add_cluster(const Params& p, int rows, float* sums) {
  const int rank = __clusterRelativeBlockRank();
  const int2 share = {p.split.div(rank * rows), p.split.div((rank + 1) * rows)};
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = share.x * Shape::kChannels + 4 * threadIdx.x; i < share.y * Shape::kChannels; i += 4 * Shape::kThreads) {
    float4* own =
        reinterpret_cast<float4*>(sums + i / Shape::kChannels * sum_pitch(Shape::kChannels) + i % Shape::kChannels);
    float4 parts[kMaxSplit], sum = {};
    CUTLASS_PRAGMA_UNROLL
    for (int peer = 0; peer < kMaxSplit; ++peer) {
      parts[peer] = peer < p.split.divisor ? *static_cast<float4*>(__cluster_map_shared_rank(own, peer)) : float4{};
    }
    CUTLASS_PRAGMA_UNROLL
    for (const float4& part : parts) sum = axpy(1, part, sum);
    *own = sum;
  }
  __cluster_barrier_arrive_relaxed();
  return share;
}

template <class Shape>
CUTLASS_DEVICE void share_sums(const float (&sums)[Shape::kSums], int rows, float* to) {
  if constexpr (Shape::kIsSwapped) {
    store_sums<Shape>(reinterpret_cast<const Sums<Shape>&>(sums), rows, to);
  } else {
    constexpr int kPitch = sum_pitch(Shape::kChannels);
    float* own = to + (threadIdx.x / 32 * 16 + lane() / 4) * kPitch + lane() % 4 * 2;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Shape::kSums; i += 2) {
      *reinterpret_cast<float2*>(own + i / 2 % 2 * 8 * kPitch + i / 4 * 8) = {sums[i], sums[i + 1]};
    }
  }
}

// Stream-K's parts of tiles go to their `slot`, which is -1 for the rest.
template <class Element, class Shape, class Terms>
CUTLASS_DEVICE void write_tile(const Params& p, const Tile& tile, int slot, const Terms& terms,
                               const float (&sums)[Shape::kSums], float* shared) {
  const auto sync = [] { ptx::sync(1, Shape::kThreads); };
  if (!Shape::kIsPersistent) sync();  // The sums take the ring's place.
  share_sums<Shape>(sums, tile.rows, shared);
  const int2 own = p.split.divisor > 1 ? add_cluster<Shape>(p, tile.rows, shared) : int2{0, tile.rows};
  sync();
  const auto write = [&]<bool kAdjacent>() {
    const Columns<Element, Shape::kChannels, kAdjacent> columns(p.n, tile.strip, strip_width(p, Shape::kChannels));
    write_rows<Shape, true>(p, columns, terms.rows + own.x, own.y - own.x, terms,
                            shared + own.x * sum_pitch(Shape::kChannels));
  };
  if (slot >= 0) {
    store_partial<Shape>(p, slot, tile.rows, shared);
  } else {
    p.n % 8 == 0 && !p.atomic ? write.template operator()<true>() : write.template operator()<false>();
  }
  __syncwarp();
  // A block's shared memory must outlive the others' reads of it.
  if (p.split.divisor > 1) __cluster_barrier_wait();
  if (Shape::kIsPersistent) sync();
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads + 32, Shape::kResidentBlocks)
    stream_with_wgmma(const __grid_constant__ WgmmaParams<Shape> params) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ RingBarriers barriers;
  __shared__ TileTerms<Element, Shape::kTokens, Shape::kChannels, /*kScaled=*/true> terms;
  const Params& p = params.p;
  constexpr int kWarps = Shape::kThreads / 32;
  const int warp = sm90::uniform(threadIdx.x / 32);
  if (warp == 0) barriers.init(kWarps);
  if (warp == kWarps && cute::elect_one_sync()) {
    params.weights.prefetch(p);
    if (!params.copies_tokens) cute::prefetch_tma_descriptor(&params.x_boxes);
  }
  __syncthreads();

  if (!p.starts_early) take_turn();
  const TileMap tiles(p, Shape::kTokens);
  typename WgmmaParams<Shape>::Ring ring{barriers, memory, params.stages, params.copies_tokens};
  if (warp == kWarps) {
    bool is_early = p.starts_early;
    for_own_tiles<Shape>(p, tiles, [&](const Tile& tile, const Piece& piece) {
      load_tile(params, tile, piece, is_early, ring);
      is_early = false;
    });
    if (is_early) take_turn();
    cute::cp_async_wait<0>();
    return;
  }
  for_own_tiles<Shape>(p, tiles, [&](const Tile& tile, const Piece& piece) {
    terms.prepare(p, tile, Shape::kChannels, Shape::kThreads);
    __syncwarp();
    float sums[Shape::kSums] = {};
    params.weights.template multiply<Element>(p, tile, piece, ring, sums);
    uint8_t* room = memory + (Shape::kIsPersistent ? params.stages * Weights::kStageBytes : 0);
    const bool is_part = Shape::kHasStreamK && p.partials && piece.end - piece.begin < p.steps;
    const int slot = is_part ? StreamRuns(p, tiles.count()).slot(blockIdx.x, piece.tile) : -1;
    write_tile<Element, Shape>(p, tile, slot, terms, sums, reinterpret_cast<float*>(room));
  });
  // Any earlier, and ptxas would take the main loops for divergent.
  if (p.may_miss_rows) fill_other_rows<Element>(p, tiles, blockIdx.x, gridDim.x, kWarps);
}

}  // namespace jax_cutlass::streamer
