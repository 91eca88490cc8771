// This is Hopper's persistent, warp-specialised grouped GEMM, put together from a loader and an epilogue.
//
// Warpgroup 0 is the producer. Two of its warps copy gathered rows, one issues TMA loads, and in the cluster's first
// block one schedules tiles. Warpgroups 1 and 2 are the consumers, which multiply and run the epilogue.
#pragma once

#include "kernels/arch/wgmma.cuh"

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/persistent/epilogue/epilogue.cuh"
#include "kernels/persistent/mainloop/mainloop.cuh"
#include "kernels/persistent/scheduler.cuh"

namespace jax_cutlass::persistent {

constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kRegisters = (1 + kConsumers) * (65536 / kThreads / 8 * 8);  // One thread of each warpgroup has these.

template <class Loader, IsEpilogue Epilogue>
struct KernelParams {
  Loader loader;
  Epilogue epilogue;
  typename Loader::Tiles::Params tiles;
  unsigned* counter;
  int lead;
  bool next_overlaps, early_release;
};

// Tells which tiles the epilogue's input follows through the stages. The loader and the consumers must agree.
template <class Epilogue>
CUTLASS_DEVICE auto input_test(const Epilogue& epilogue) {
  if constexpr (Epilogue::kHasInput) {
    return [&epilogue, any = epilogue.has_input()](const Tile& tile) { return any && epilogue.reads_input(tile); };
  } else {
    return [](const Tile&) { return false; };
  }
}

// A producer warp loads every tile's stages. `kCopies` says whether it copies by `cp.async`, or issues the TMA loads.
template <bool kCopies, TileLayout kLayout, class Loader, class Epilogue>
CUTLASS_DEVICE void load_tiles(const KernelParams<Loader, Epilogue>& params, SharedStorage& shared) {
  TileReader<kLayout> tiles{shared};
  StageWriter stages{shared, kCopies};
  const auto has_input = input_test(params.epilogue);
  for (BlockTile<kLayout> tile; tiles.next(tile);) {
    if (kCopies && !params.loader.copies()) continue;
    params.loader.load(tile, stages);
    if constexpr (Epilogue::kHasInput) {
      if (has_input(tile)) params.epilogue.input.load(tile, stages);
    }
  }
}

// This stands for an epilogue's terms until they are fetched.
struct NoTerms {
  CUTLASS_DEVICE NoTerms(const auto&...) {}
};

template <class Element, TileLayout kLayout, class Loader, class Epilogue>
CUTLASS_DEVICE void consume_tiles(const KernelParams<Loader, Epilogue>& params, SharedStorage& shared, int consumer) {
  TileReader<kLayout> tiles{shared};
  ConsumerContext context{shared, consumer, {shared, params.loader.gathers()}, {shared, consumer}, {}};
  context.stages.early_release = params.early_release;
  const auto has_input = input_test(params.epilogue);
  constexpr bool kDefers = Loader::kHasSpareRegisters && Epilogue::kDefersStores;
  [[maybe_unused]] typename Deferral<Epilogue, Element, kLayout>::Store deferred;
  Accumulators accumulators = {};
  for (BlockTile<kLayout> tile; tiles.next(tile);) {
    // 1. Start the loads of the epilogue's terms, if the main loop has registers for them.
    using ForTile = typename Epilogue::template ForTile<Element, kLayout>;
    std::conditional_t<FillsRegisters<Loader>, NoTerms, ForTile> epilogue(params.epilogue, tile, consumer);

    // 2. Run the main loop, during whose first steps the last tile's deferred store leaves.
    if (tile.slices == 0 || params.epilogue.is_idle(tile, consumer)) {
      context.stages.skip(params.loader.steps(tile));
      CUTLASS_PRAGMA_UNROLL
      for (float& sum : accumulators) sum = 0;
    } else {
      context.stages.stagger.lead = params.epilogue.is_idle(tile, kConsumers - 1) ? 0 : params.lead;
      if constexpr (kDefers) {
        params.loader.template multiply<Element>(tile, consumer, context.stages, accumulators, [&](int step) {
          deferred.at_step(step, params.epilogue.output, context);
        });
      } else {
        params.loader.template multiply<Element>(tile, consumer, context.stages, accumulators);
      }
    }

    // 3. Run the epilogue.
    if constexpr (kDefers) {
      deferred.flush(params.epilogue.output, context);
      deferred = epilogue.finish_later(tile, accumulators, has_input(tile), context);
    } else if constexpr (FillsRegisters<Loader>) {
      ForTile(params.epilogue, tile, consumer).finish(tile, accumulators, has_input(tile), context);
    } else {
      epilogue.finish(tile, accumulators, has_input(tile), context);
    }
  }
  if constexpr (kDefers) deferred.flush(params.epilogue.output, context);
  StoreTileWriter::drain();
}

template <class Element, TileLayout kLayout, class Loader, class Epilogue>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    grouped_kernel(const __grid_constant__ KernelParams<Loader, Epilogue> params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);

  // 1. Set up the barriers in both blocks of the cluster. A kernel that shares the card first lets the next one start.
  if (params.next_overlaps) pdl_release();
  if (threadIdx.x == 0) shared.init(params.loader.copies());
  cute::cluster_sync();
  ptx::compiler_fence();

  // 2. Give each warp its role, and move registers from the producers to the consumers. Gathering needs more.
  constexpr int kProducerRegisters = IsAlwaysTall<Loader> ? 40 : 72;
  const int warp_in_block = uniform(threadIdx.x / 32);
  const int warpgroup = warp_in_block / kWarpsPerWarpgroup, warp = warp_in_block % kWarpsPerWarpgroup;
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp < kCopyWarps) {
      load_tiles<true, kLayout>(params, shared);
    } else if (warp < kLoaderWarps) {
      load_tiles<false, kLayout>(params, shared);
    } else if (cute::block_rank_in_cluster() == 0) {
      deal_tiles(typename Loader::Tiles(params.tiles), params.counter, shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kRegisters - kProducerRegisters) / kConsumers>();
    consume_tiles<Element, kLayout>(params, shared, warpgroup - 1);
  }
  // 3. Wait for the other block, which may still signal this one's barriers.
  __syncwarp();
  cute::cluster_sync();
}

template <TileLayout kLayout, class Loader, class Epilogue>
void launch_kernel(Stream stream, DType dtype, const Plan& plan, KernelParams<Loader, Epilogue> params) {
  require_wgmma(stream);
  expect(plan.counter, {DType::kInt32}, {});
  const int64_t max_tiles = params.tiles.max_tiles();
  require(max_tiles <= INT_MAX, "the product has more than 2**31 tiles: split it");
  if (max_tiles == 0) return;

  require(plan.lead >= 0 && plan.lead <= kStages, "a consumer can lead by at most the ring of stages");
  require(plan.reserved_clusters >= 0, "a plan's reserved clusters cannot be negative");
  params.lead = plan.lead;
  params.next_overlaps = stream.next_overlaps;
  params.early_release = plan.early_release;
  params.counter = plan.counter.as<unsigned>();
  if (params.counter) enqueue_clear(stream, params.counter, sizeof(unsigned));
  const int room = device_facts(stream.device).multiprocessors / kClusterSize;
  const int clusters = std::clamp<int64_t>(room - plan.reserved_clusters, 1, max_tiles);
  const auto launch = [&]<class Element>(Element) {
    enqueue(stream, "launching a grouped GEMM", grouped_kernel<Element, kLayout, Loader, Epilogue>,
            {.blocks = clusters * kClusterSize,
             .threads = kThreads,
             .shared_bytes = sizeof(SharedStorage),
             .max_shared_bytes = sizeof(SharedStorage)},
            params);
  };
  if constexpr (IsTf32<Loader>) {
    launch(float{});
  } else if constexpr (IsFp4InFloat16<Loader>) {
    launch(Float16{});
  } else {
    with_element<Loader::kNeedsBFloat16>(dtype, launch);
  }
}

// Launches the kernel in the layout that `plan` names.
template <class Loader, class Epilogue>
void launch_kernel(Stream stream, DType dtype, const Plan& plan, const KernelParams<Loader, Epilogue>& params) {
  if constexpr (Loader::kMayBeTall) {
    if (plan.layout == TileLayout::kTall) return launch_kernel<TileLayout::kTall>(stream, dtype, plan, params);
  }
  require(plan.layout == TileLayout::kWide && !IsAlwaysTall<Loader>, "this product needs the other layout");
  if constexpr (!IsAlwaysTall<Loader>) launch_kernel<TileLayout::kWide>(stream, dtype, plan, params);
}

}  // namespace jax_cutlass::persistent
