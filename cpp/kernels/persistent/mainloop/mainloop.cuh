// States the interface of a main loop of the persistent kernel. `ProductLoader` knows a recipe only through it.
//
// A main loop has a host side, which describes the weights to TMA, a producer side, which puts a tile's share of them
// into each stage, and a consumer side, which multiplies those stages.
#pragma once

#include <concepts>

#include "kernels/persistent/mainloop/row_copy.cuh"

namespace jax_cutlass::persistent {

// A feeder is the producer side. The TMA warp makes one for each tile and each `part` of k.
template <class Feeder, class Loop>
concept IsFeeder =
    requires(Feeder feeder, const Loop& loop, const WideTile& tile, const IndexedRows& x, int part, int step,
             int end_step, int in_batch, int slot, uint8_t* stage, Barrier& barrier, SharedStorage& shared) {
      Feeder(loop, tile, x, part, end_step);

      // The whole warp calls this every `kBatchSteps` steps, so that the feeder can fetch scales ahead of them.
      int{Feeder::kBatchSteps};
      feeder.begin_batch(step);

      // At each step, one thread starts TMA loads of so many bytes.
      { feeder.bytes(tile) } -> std::same_as<int>;
      feeder.load(tile, step, stage, barrier);

      // The whole warp then stores whatever else the stage needs.
      feeder.write(in_batch, shared, slot);
    };

// Such a main loop, or its loader, is compiled only for float16.
template <class Loop>
concept IsFp4InFloat16 = Loop::kIsFp4InFloat16;

// If a main loop has `kCopiesScales`, the copying warps bring each step's scales by `cp.async`.
template <class Loop>
concept HasScaleCopy = requires(const Loop& loop, const WideTile& tile, const IndexedRows& x, int part, int first_step,
                                int slot, SharedStorage& shared) {
  { typename Loop::ScaleCopy(loop, tile, x, part, first_step).copy_next(shared, slot) };
};

// The elements of a TF32 main loop, or of its loader, are two 16-bit words each.
template <class Loop>
concept IsTf32 = Loop::kWords == 2;

// Such a main loop, or its loader, has no wide layout. It takes rows that are already gathered, so a `gather` only
// drops some of them.
template <class Loop>
concept IsAlwaysTall = Loop::kIsAlwaysTall;

// Such a main loop, or its loader, leaves no registers for the epilogue's terms, which are then fetched after it.
template <class Loop>
concept FillsRegisters = Loop::kFillsRegisters;

// A main loop that also names an `UpdateMma` takes an adapter's update: see update.cuh.
template <class Loop>
concept IsMainloop = requires(const Loop& loop, const Product& product, TileLayout layout, const WideTile& tile,
                              int consumer, StageReader& stages, Accumulators& accumulators) {
  Loop(product, layout);

  int{Loop::kRowUnits};            // A tile has at most so many row units.
  int{Loop::kRowGrain};            // All but a group's last tile have a multiple of so many rows.
  bool{Loop::kMayBeTall};          // It takes the tall layout as well as the wide one.
  bool{Loop::kNeedsBFloat16};      // It is not compiled for float16.
  bool{Loop::kSkipsPanels};        // A tile whose columns end early takes less time, so it is scheduled last.
  bool{Loop::kHasSpareRegisters};  // It has room for a `DeferredStore`, and `multiply` takes a callback for each step.

  requires IsFeeder<typename Loop::Feeder, Loop>;
  requires Loop::kCopiesScales == HasScaleCopy<Loop>;

  // A consumer sets its accumulators to the tile's product, with the recipe's scales applied. It waits for each of the
  // tile's stages, of which there is at least one, and releases or holds it.
  loop.template multiply<BFloat16>(tile, consumer, stages, accumulators);
};

// Calls `function.template operator()<kHeight>()` with the block's height of `tile`, or that of `kFewestUnits`.
template <int kMostUnits, int kFewestUnits = 1, TileLayout kLayout, class Function>
CUTLASS_DEVICE void with_height(const BlockTile<kLayout>& tile, Function function) {
  if constexpr (kMostUnits > kFewestUnits) {
    if (tile.row_units() < kMostUnits) return with_height<kMostUnits - 1, kFewestUnits>(tile, function);
  }
  function.template operator()<kMostUnits * BlockTile<kLayout>::kHeightPerUnit>();
}

struct DoNothing {
  CUTLASS_DEVICE void operator()(int) const {}
};

}  // namespace jax_cutlass::persistent
