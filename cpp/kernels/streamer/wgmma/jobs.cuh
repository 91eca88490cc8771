// The warp that issues TMA loads finds a block's tiles, and tells the others. That spares them the time and the
// registers.
#pragma once

#include "kernels/streamer/wgmma/last_wave.cuh"
#include "kernels/streamer/wgmma/ring.cuh"
#include "kernels/streamer/wgmma/shape.cuh"

namespace jax_cutlass::streamer {

struct alignas(16) Job {
  Tile tile;        // A tile with no rows ends the block's work.
  int begin, end;   // The block takes these steps of the tile.
  int first_block;  // Under stream-K, this is the first block that has steps of the tile.
};

// Jobs pass through a ring whose slots nobody frees. If a block has several jobs, each has a step, so the ring of
// stages keeps the finder from lapping a reader.
class Jobs {
  static constexpr int kSlots = 16;
  static_assert(kSlots > kMaxStages + 1);
  static constexpr int kSetupBarrier = 2, kFinderBarrier = 3, kSetupWarps = 2, kFinderThreads = 32 * (kSetupWarps + 1);

 public:
  CUTLASS_DEVICE void init() {
    CUTLASS_PRAGMA_UNROLL
    for (Barrier& barrier : found_) barrier.init(1);
  }

  // Every warp but the finder calls this once it has set up its barriers, which the first two warps do. The finder
  // waits for those only when it has the first job. It has a barrier of its own, since PTX lets a whole block meet only
  // at one instruction.
  template <class Shape>
  static CUTLASS_DEVICE void end_setup(int warp) {
    if (warp < kSetupWarps) asm volatile("bar.arrive %0, %1;" ::"n"(kFinderBarrier), "n"(kFinderThreads) : "memory");
    ptx::sync(kSetupBarrier, Shape::kBlockThreads - 32);
  }

  // Finds each of this block's jobs, publishes it, and calls `function(job)`.
  template <class Shape, class Tiles, class Function>
  CUTLASS_DEVICE void find(const Params& p, const Tiles& tiles, Function function) {
    const int count = sm90::uniform(tiles.count());
    const bool streams = Shape::kIsPersistent && p.partials;
    KRange range = streams ? LastWave<Shape>::first_range(p, count) : split_range(p, blockIdx.x);
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned turn = 0;; ++turn) {
      Job job{.begin = range.begin, .end = range.end};
      if (sm90::uniform(range.tile) < count) job.tile = tiles[range.tile];
      if (Shape::kTakesLastStrips) job.tile.strip += p.first_strip;
      if (streams && range.begin > 0) job.first_block = LastWave<Shape>(p, count).first_block(range.tile);
      job = uniform(job);
      if (turn == 0) ptx::sync(kFinderBarrier, kFinderThreads);
      if (cute::elect_one_sync()) jobs_[turn % kSlots] = job, found_[turn % kSlots].arrive();
      __syncwarp();
      if (job.tile.rows == 0) return;
      function(with_group<Shape>(p, job));
      if (takes_one_tile<Shape>(p)) return;
      range = streams ? LastWave<Shape>::next_range(p, count, range) : KRange{range.tile + int(gridDim.x), 0, p.steps};
    }
  }

  // Calls `function(job)` for the same jobs in another warp. Unless the block takes one tile, that must be a warp which
  // every stage waits for.
  template <class Shape, class Function>
  CUTLASS_DEVICE void follow(const Params& p, Function function) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned turn = 0;; ++turn) {
      found_[turn % kSlots].wait(turn / kSlots);
      const Job job = uniform(jobs_[turn % kSlots]);
      if (job.tile.rows == 0) return;
      function(with_group<Shape>(p, job));
      if (takes_one_tile<Shape>(p)) return;
    }
  }

 private:
  // Waits for a deferred group. A row that names none takes the last, and nobody reads its results.
  template <class Shape>
  static CUTLASS_DEVICE Job with_group(const Params& p, Job job) {
    if (!defers_groups<Shape>(p)) return job;
    pdl_wait(p.next_overlaps);
    if (job.tile.group == kSharedGroup) return job;
    job.tile.group = sm90::uniform(int(min(unsigned(p.row_groups[job.tile.first_row]), p.groups.num_local - 1u)));
    return job;
  }

  static CUTLASS_DEVICE Job uniform(const Job& job) {
    using sm90::uniform;
    const Tile& tile = job.tile;
    return {{uniform(tile.group), uniform(tile.first_row), uniform(tile.rows), uniform(tile.strip)},
            uniform(job.begin),
            uniform(job.end),
            uniform(job.first_block)};
  }

  Job jobs_[kSlots];
  Barrier found_[kSlots];
};

}  // namespace jax_cutlass::streamer
