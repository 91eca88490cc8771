// Defines shared memory, and the rings through which the kernel's roles pass work:
//
//   scheduler --tiles--> loader --stages--> consumers --store tiles--> TMA
//             `------------tiles------------^
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/arch/barrier.cuh"
#include "kernels/persistent/tile.cuh"

namespace jax_cutlass::persistent {

constexpr int kTileSlots = 2;
constexpr int kStages = 4;
constexpr int kStageBytes = 6 * kPanelBytes;
constexpr int kStoreSlots = 4;  // Each consumer has so many store tiles.
constexpr int kConsumerWarps = kConsumers * kWarpsPerWarpgroup;

struct SharedStorage {
  alignas(1024) uint8_t stages[kStages][kStageBytes];
  uint8_t store_tiles[kConsumers][kStoreSlots][kStoreTileBytes];
  union {
    float row_factors[kConsumers][kTileSide];
    float4 row_scales[kStages][32];  // `UnswappedFp8` uses these and `panel_scales`.
  };
  Tile tiles[kTileSlots];
  Barrier tile_full[kTileSlots], tile_empty[kTileSlots];  // Only the first block's `tile_empty` is used.
  Barrier stage_full[kStages], stage_empty[kStages];
  Barrier leader_done;  // See `Stagger`.
  alignas(8) float panel_scales[kStages][4];
  uint2 row_maxima[kConsumers][32];  // `QuantizedOutput` uses these.

  // `loader_copies` says whether the copying warps take part. If so, all their threads arrive at every stage.
  CUTLASS_DEVICE void init(bool loader_copies) {
    for (Barrier& barrier : tile_full) barrier.init(1);
    for (Barrier& barrier : tile_empty) barrier.init(kClusterSize * (kLoaderWarps + kConsumerWarps));
    for (Barrier& barrier : stage_full) barrier.init(1 + (loader_copies ? 32 * kCopyWarps : 0));
    for (Barrier& barrier : stage_empty) barrier.init(kClusterSize * kConsumerWarps);
    leader_done.init(kWarpsPerWarpgroup);
    cutlass::arch::fence_barrier_init();
  }
};
static_assert(sizeof(SharedStorage) <= 227 * 1024, "Hopper gives a block at most 227 KiB of shared memory");

// This is a warp's place in the ring of tiles.
template <TileLayout kLayout>
struct TileReader {
  SharedStorage& shared;
  uint32_t count = 0;

  // Returns false when no tile is left.
  CUTLASS_DEVICE bool next(BlockTile<kLayout>& tile) {
    const int slot = count % kTileSlots;
    shared.tile_full[slot].wait(count++ / kTileSlots);
    const Tile& sent = shared.tiles[slot];
    tile = {{uniform(sent.group), uniform(sent.first_row), uniform(sent.rows), uniform(sent.first_column),
             uniform(sent.slices), uniform(sent.k_begin), uniform(sent.k_end), uniform(sent.matrix)},
            int(cute::block_rank_in_cluster())};
    __syncwarp();
    if (tile.rows == 0) return false;
    shared.tile_empty[slot].arrive_in_block(0, lane() == 0);
    return true;
  }
};

// This is a producer warp's place in the ring of stages. Both blocks of a cluster pass through the same number of
// stages.
struct StageWriter {
  SharedStorage& shared;
  bool copies;  // If not, this is the warp that issues TMA loads.
  uint32_t count = 0;

  // Waits until both blocks are done with the stage, since a multicast overwrites it in both.
  CUTLASS_DEVICE uint8_t* acquire() {
    shared.stage_empty[count % kStages].wait(count / kStages - 1);
    return shared.stages[count % kStages];
  }

  // One thread arrives here for each stage, expecting all the bytes that TMA will bring to this block.
  CUTLASS_DEVICE Barrier& barrier() { return shared.stage_full[count % kStages]; }

  CUTLASS_DEVICE void commit() {
    if (copies) barrier().arrive_after_copies();
    ++count;
  }
};

// A stagger gives the overlap of a ping-pong kernel to two consumers that share one tile. The second leaves the tile's
// last steps until the first has begun all its own. Either keeps the tensor cores busy alone, so each one's epilogue
// then hides behind the other's steps.
struct Stagger {
  int lead = 0;        // The first consumer leads by so many steps in this tile. Both must agree on it.
  uint32_t count = 0;  // So many tiles have had a lead.

  // With more steps than stages, the ring keeps the first consumer within one phase of the second.
  CUTLASS_DEVICE bool suits(int steps) const { return lead > 0 && steps > kStages; }
};

// This is a consumer warp's place in the ring of stages. It releases every stage after waiting for it.
struct StageReader {
  SharedStorage& shared;
  bool copied;         // If so, `cp.async` writes what wgmma reads, which needs a proxy fence.
  uint32_t count = 0;  // The warp has waited for so many stages.
  int held = -1;
  Stagger stagger = {};
  bool early_release = false;  // See `Plan`.

  CUTLASS_DEVICE uint8_t* wait() {
    const int slot = count % kStages;
    shared.stage_full[slot].wait(count++ / kStages);
    if (copied) ptx::fence_async_proxy();
    return shared.stages[slot];
  }

  // Releases the latest stage, or the one `age` before it.
  CUTLASS_DEVICE void release(int age = 0, bool releases = true) {
    shared.stage_empty[(count - 1 - age) % kStages].arrive_in_block(lane(), releases && lane() < kClusterSize);
  }

  // Keeps the latest stage instead, for TMA to store from. It must be released before the ring returns to it.
  CUTLASS_DEVICE void hold() { held = (count - 1) % kStages; }

  CUTLASS_DEVICE void release_held() {
    if (held < 0) return;
    cute::tma_store_wait<0>();
    __syncwarp();
    shared.stage_empty[held].arrive_in_block(lane(), lane() < kClusterSize);
    held = -1;
  }

  CUTLASS_DEVICE void skip(int steps) {
    release_held();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      wait();
      __syncwarp();
      release();
    }
  }
};

// This is a cursor that `LooksAhead`, for one tile whose stages come by TMA alone.
class StagesAhead {
 public:
  CUTLASS_DEVICE explicit StagesAhead(StageReader& stages)
      : stages_(stages), empty_(ptx::opaque(stages.shared.stage_empty[0].address_in_block(lane() % kClusterSize))) {}

  CUTLASS_DEVICE const uint8_t* wait() { return stages_.wait(); }

  CUTLASS_DEVICE void ask(bool advances) {
    behind_ = slot();
    stages_.count += advances;
    has_come_ = stages_.shared.stage_full[slot()].has_completed(phase());
  }

  CUTLASS_DEVICE const uint8_t* take() {
    if (__builtin_expect(!has_come_, false)) stages_.shared.stage_full[slot()].wait(phase());
    ptx::compiler_fence();
    return stages_.shared.stages[slot()];
  }

  CUTLASS_DEVICE void release_behind() {
    Barrier::arrive_at(empty_ + behind_ * sizeof(Barrier), lane() < kClusterSize);
  }

 private:
  CUTLASS_DEVICE uint32_t slot() const { return (stages_.count - 1) % kStages; }
  CUTLASS_DEVICE uint32_t phase() const { return (stages_.count - 1) / kStages; }

  StageReader& stages_;
  const uint32_t empty_;  // Each of the first lanes signals one block.
  uint32_t behind_;
  bool has_come_;
};

}  // namespace jax_cutlass::persistent
