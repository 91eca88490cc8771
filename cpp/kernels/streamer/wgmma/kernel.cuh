// This is the warp-specialised streamer for quantized weights on Hopper. The block's first warpgroups are consumers.
// Each multiplies its share of the channels by all the tile's tokens (swap-AB), or 64 tokens by all the channels. The
// warps after them are producers.
//
// Beside wgmma a warp issues an instruction only every few cycles, and a step has few to spare. So TMA's loads and the
// copies have a warp each, at least.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/streamer/epilogue.cuh"
#include "kernels/streamer/wgmma/jobs.cuh"
#include "kernels/streamer/wgmma/mainloop.cuh"
#include "kernels/streamer/wgmma/write.cuh"
#include "kernels/streamer/wgmma/write_directly.cuh"

namespace jax_cutlass::streamer {

template <class Shape>
struct WgmmaParams {
  using Weights = MainloopOf<Shape>;
  static_assert(IsWgmmaMainloop<Weights>);
  using Ring = RingCursor<Weights::kStageBytes>;

  CUtensorMap x_boxes;
  cute::array<Weights, 1 + kHasShared<Shape>> weights;  // Any second ones are a shared expert's.
  typename Shape::Params p;
  int stages;
  bool copies_tokens, writes_directly;
  uint64_t mark;  // See `PartialSums`.

  // Tells whether the copying warps take part.
  CUTLASS_DEVICE bool copies() const { return copies_tokens || Weights::kCopiesScales; }

  CUTLASS_DEVICE void prefetch() const {
    for (const Weights& each : weights) each.prefetch(p);
    if (!copies_tokens) cute::prefetch_tma_descriptor(&x_boxes);
  }
};

// The TMA warp loads a job's stages. If it `is_early`, the ring fills with weights before the PDL wait.
template <class Shape>
CUTLASS_DEVICE void load_boxes(const WgmmaParams<Shape>& params, const Job& job, bool is_early,
                               typename WgmmaParams<Shape>::Ring& ring) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  using Tokens = typename Weights::Tokens;
  const Params& p = params.p;
  const auto source = source_of(params.p, job.tile);
  const int bytes = params.weights[0].box_bytes(p) + (params.copies_tokens ? 0 : Tokens::box_bytes(p));
  const auto load = [&](int begin, int end, auto& cursor, bool weights, bool tokens) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = begin; step < end; ++step, cursor.advance()) {
      uint8_t* stage = weights ? cursor.acquire() : cursor.stage();
      if (cute::elect_one_sync()) {
        if (weights) cursor.barrier().arrive_expecting(bytes);
        if (weights) params.weights[source.is_shared].load_boxes(p, source.tile, step, stage, cursor.barrier());
        if (tokens) Tokens::load_boxes(params.x_boxes, job.tile, step, stage, cursor.barrier());
      }
      __syncwarp();
    }
  };
  const int early_end = is_early ? min(job.begin + params.stages, job.end) : job.begin;
  if (is_early) {
    auto ahead = ring;
    load(job.begin, early_end, ahead, true, false);
    pdl_wait(p.next_overlaps);
    load(job.begin, early_end, ring, false, !params.copies_tokens);
  }
  load(early_end, job.end, ring, true, !params.copies_tokens);
}

template <class Shape>
CUTLASS_DEVICE void copy_rows(const WgmmaParams<Shape>& params, const Job& job, bool is_early,
                              typename WgmmaParams<Shape>::Ring& ring) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  const auto source = source_of(params.p, job.tile);
  typename Weights::Tokens tokens(source.p, source.in_x, params.copies_tokens ? job.tile.rows : 0, job.begin);
  typename Weights::ScaleCopy scales(source.p, source.in_x, job.begin);
  if (is_early) pdl_wait(params.p.next_overlaps);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int step = job.begin; step < job.end; ++step) {
    const uint32_t stage = ptx::shared_address(ring.acquire());
    scales.copy_next(stage);
    tokens.copy_next(stage);
    ring.commit();
  }
}

// The cluster's two barriers in `write_tile` count the loading warps too.
CUTLASS_DEVICE void pass_cluster_barriers(const Params& p) {
  for (int i = 0; i < 2 && p.split.divisor > 1; ++i) {
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }
}

template <class Shape>
CUTLASS_DEVICE void load_tiles(const WgmmaParams<Shape>& params, Jobs& jobs, int loader,
                               typename WgmmaParams<Shape>::Ring& ring) {
  const Params& p = params.p;
  bool is_early = p.starts_early;
  const auto finish = [&] {
    if (is_early) pdl_wait(p.next_overlaps);
    is_early = false;
    pass_cluster_barriers(p);
  };
  const bool copies = loader < Shape::kCopiers && params.copies();
  const bool finds = loader == Shape::kLoaders - 1;
  if (finds && p.is_simple) {
    return jobs.find<Shape>(p, EqualTiles(p), [&](const Job& job) {
      load_boxes(params, job, false, ring);
      pass_cluster_barriers(p);
    });
  }
  if (finds) {
    jobs.find<Shape>(p, TileMapOf<Shape>(params.p, Shape::kTokens, defers_groups<Shape>(p)), [&](const Job& job) {
      load_boxes(params, job, is_early, ring);
      finish();
    });
  } else if (copies || takes_one_tile<Shape>(p)) {
    jobs.follow<Shape>(p, [&](const Job& job) {
      if (copies) copy_rows(params, job, is_early, ring);
      finish();
    });
  }
  if (is_early || defers_groups<Shape>(p)) pdl_wait(p.next_overlaps);
  cute::cp_async_wait<0>();
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kBlockThreads, Shape::kResidentBlocks)
    stream_with_wgmma(const __grid_constant__ WgmmaParams<Shape> params) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ RingBarriers barriers;
  __shared__ Jobs jobs;
  __shared__ TileTerms<Element, Shape::kTokens, Shape::kChannels, /*kScaled=*/true> terms;
  const Params& p = params.p;
  constexpr int kWarps = Shape::kThreads / 32;
  const int warp = sm90::uniform(threadIdx.x / 32);

  // 1. Set up the barriers, and prefetch the TMA descriptors.
  if (warp < 3 && cute::elect_one_sync()) {
    if (warp == 0) barriers.init(params.copies() ? Shape::kCopiers : 0, kWarps);
    if (warp == 1) jobs.init();
    if (warp == 2) params.prefetch();
  }
  __syncwarp();
  if (warp != kWarps + Shape::kLoaders - 1) jobs.end_setup<Shape>(warp);
  if (!p.starts_early && !p.is_simple && !defers_groups<Shape>(p)) pdl_wait(p.next_overlaps);
  typename WgmmaParams<Shape>::Ring ring{barriers, memory, params.stages, params.copies_tokens};

  // 2. The producers find the block's jobs, and load their stages.
  if (warp >= kWarps) {
    if constexpr (Shape::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<Shape::kLoaderRegisters>();
    return load_tiles(params, jobs, warp - kWarps, ring);
  }
  if constexpr (Shape::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<Shape::kConsumerRegisters>();
  jobs.follow<Shape>(p, [&](const Job& job) __attribute__((always_inline)) {
    const Tile& tile = job.tile;
    using Direct = DirectWriter<Element, Shape>;

    // 3. The consumers fetch the epilogue's terms, and run the main loop.
    const bool ends_tile = takes_one_tile<Shape>(p) || job.end == p.steps;
    if (ends_tile && (!params.writes_directly || Direct::needs_terms(p))) {
      const auto source = source_of(params.p, tile);
      terms.prepare(source.p, source.tile, Shape::kChannels, Shape::kThreads);
    }
    __syncwarp();
    float accumulators[Shape::kAccumulators] = {};
    params.weights[0].template multiply<Element>(p, job, ring, accumulators);

    // 4. Under stream-K, pass the accumulators on, or add those of earlier blocks.
    if (!takes_one_tile<Shape>(p)) {
      const PartialSums<Shape> partial(p, params.mark, tile.rows);
      if (!ends_tile) return partial.leave(accumulators);
      if (job.begin > 0) partial.collect(job.first_block, accumulators);
    }

    // 5. Run the epilogue.
    uint8_t* room = memory + (takes_one_tile<Shape>(p) ? 0 : params.stages * Weights::kStageBytes);
    if (params.writes_directly) return Direct::write(p, tile, terms, accumulators, room);
    write_tile<Element, Shape>(p, tile, terms, accumulators, reinterpret_cast<float*>(room));
  });
  // 6. Fill the rows that no tile writes. If this came earlier, ptxas would take the main loops for divergent.
  if (p.may_miss_rows) fill_other_rows<Element>(p, TileMap(p, Shape::kTokens), blockIdx.x, gridDim.x, kWarps);
  // Whatever waits for this kernel must also wait for one that it ran beside.
  if (Shape::kTakesLastStrips && p.first_strip && blockIdx.x == gridDim.x - 1) pdl_wait(p.next_overlaps);
}

}  // namespace jax_cutlass::streamer
