// The streamer for quantized weights on Hopper. Each of the block's first warpgroups multiplies its share of the
// channels by all the tile's tokens with wgmma, or 64 tokens by all its channels. The warps after them load.
//
// Beside wgmma a warp issues an instruction only every few cycles, and a step has few to spare. So TMA's loads and the
// copies have a warp each, at least.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/streamer/epilogue.cuh"
#include "kernels/streamer/wgmma/fp8.cuh"
#include "kernels/streamer/wgmma/nibbles.cuh"
#include "kernels/streamer/wgmma/write.cuh"

namespace jax_cutlass::streamer {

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

  // Whether the copying warps take part.
  CUTLASS_DEVICE bool copies() const { return copies_tokens || Weights::kCopiesScales; }
};

// If it `is_early`, the ring fills with weights before the kernel takes its turn.
template <class Shape>
CUTLASS_DEVICE void load_boxes(const WgmmaParams<Shape>& params, const Tile& tile, const Piece& piece, bool is_early,
                               typename WgmmaParams<Shape>::Ring& ring) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  using Tokens = typename Weights::Tokens;
  const Params& p = params.p;
  const int bytes = params.weights.box_bytes(p) + (params.copies_tokens ? 0 : Tokens::box_bytes(p));
  const auto load = [&](int begin, int end, auto& cursor, bool weights, bool tokens) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = begin; step < end; ++step, cursor.advance()) {
      uint8_t* stage = weights ? cursor.acquire() : cursor.stage();
      if (cute::elect_one_sync()) {
        if (weights) cursor.barrier().arrive_expecting(bytes);
        if (weights) params.weights.load_boxes(p, tile, step, stage, cursor.barrier());
        if (tokens) Tokens::load_boxes(params.x_boxes, tile, step, stage, cursor.barrier());
      }
      __syncwarp();
    }
  };
  const int early_end = is_early ? min(piece.begin + params.stages, piece.end) : piece.begin;
  if (is_early) {
    auto ahead = ring;
    load(piece.begin, early_end, ahead, true, false);
    take_turn();
    load(piece.begin, early_end, ring, false, !params.copies_tokens);
  }
  load(early_end, piece.end, ring, true, !params.copies_tokens);
}

template <class Shape>
CUTLASS_DEVICE void copy_rows(const WgmmaParams<Shape>& params, const Tile& tile, const Piece& piece, bool is_early,
                              typename WgmmaParams<Shape>::Ring& ring) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  typename Weights::Tokens tokens(params.p, tile, params.copies_tokens ? tile.rows : 0, piece.begin);
  typename Weights::ScaleCopy scales(params.p, tile, piece.begin);
  if (is_early) take_turn();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int step = piece.begin; step < piece.end; ++step) {
    const uint32_t stage = ptx::shared_address(ring.acquire());
    scales.copy_next(stage);
    tokens.copy_next(stage);
    ring.commit();
  }
}

template <class Shape>
CUTLASS_DEVICE void load_tiles(const WgmmaParams<Shape>& params, const TileMap& tiles, int loader,
                               typename WgmmaParams<Shape>::Ring& ring) {
  const Params& p = params.p;
  bool is_early = p.starts_early;
  for_own_tiles<Shape>(p, tiles, [&](const Tile& tile, const Piece& piece) {
    if (loader == Shape::kLoaders - 1) {
      load_boxes(params, tile, piece, is_early, ring);
    } else if (loader < Shape::kCopiers && params.copies()) {
      copy_rows(params, tile, piece, is_early, ring);
    } else if (is_early) {
      take_turn();
    }
    is_early = false;
    // The cluster's two barriers in `write_tile` count these warps too.
    for (int i = 0; i < 2 && p.split.divisor > 1; ++i) {
      __cluster_barrier_arrive_relaxed();
      __cluster_barrier_wait();
    }
  });
  if (is_early) take_turn();
  cute::cp_async_wait<0>();
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kResidentBlocks)
    stream_with_wgmma(const __grid_constant__ WgmmaParams<Shape> params) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ RingBarriers barriers;
  __shared__ TileTerms<Element, Shape::kTokens, Shape::kChannels, /*kScaled=*/true> terms;
  const Params& p = params.p;
  constexpr int kWarps = Shape::kThreads / 32;
  const int warp = sm90::uniform(threadIdx.x / 32);
  if (warp == 0) barriers.init(params.copies() ? Shape::kCopiers : 0, kWarps);
  if (warp == kWarps + Shape::kLoaders - 1 && cute::elect_one_sync()) {
    params.weights.prefetch(p);
    if (!params.copies_tokens) cute::prefetch_tma_descriptor(&params.x_boxes);
  }
  __syncthreads();

  if (!p.starts_early) take_turn();
  const TileMap tiles(p, Shape::kTokens);
  typename WgmmaParams<Shape>::Ring ring{barriers, memory, params.stages, params.copies_tokens};
  if (warp >= kWarps) {
    if constexpr (Shape::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<Shape::kLoaderRegisters>();
    return load_tiles(params, tiles, warp - kWarps, ring);
  }
  if constexpr (Shape::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<Shape::kConsumerRegisters>();
  for_own_tiles<Shape>(p, tiles, [&](const Tile& tile, const Piece& piece) __attribute__((always_inline)) {
    terms.prepare(p, tile, Shape::kChannels, Shape::kThreads);
    __syncwarp();
    float sums[Shape::kSums] = {};
    params.weights.template multiply<Element>(p, tile, piece, ring, sums);
    uint8_t* room = memory + (takes_one_tile<Shape>(p) ? 0 : params.stages * Weights::kStageBytes);
    const bool is_part = Shape::kHasStreamK && p.partials && piece.end - piece.begin < p.steps;
    const int slot = is_part ? StreamRuns(p, tiles.count()).slot(blockIdx.x, piece.tile) : -1;
    write_tile<Element, Shape>(p, tile, slot, terms, sums, reinterpret_cast<float*>(room));
  });
  // Any earlier, and ptxas would take the main loops for divergent.
  if (p.may_miss_rows) fill_other_rows<Element>(p, tiles, blockIdx.x, gridDim.x, kWarps);
}

}  // namespace jax_cutlass::streamer
