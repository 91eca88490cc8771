// Derives a wgmma variant's warps, their registers, and the room for its accumulators.
#pragma once

#include "kernels/arch/warpgroup.cuh"
#include "kernels/mma/ring.cuh"
#include "kernels/streamer/shared_expert.cuh"
#include "kernels/streamer/wgmma/variants.h"

namespace jax_cutlass::streamer {

template <WgmmaVariant V, class R>
struct WgmmaShape {
  using Recipe = R;
  using Params = streamer::Params;
  static constexpr int kTokens = V.tokens, kChannels = V.channels, kDepth = V.depth,
                       kResidentBlocks = V.resident_blocks;
  // Under swap-AB the channels take wgmma's M side. A thread then needs a quarter of the tokens' FP8 scales, which for
  // many tokens is more than shared memory can deliver.
  static constexpr bool kIsSwapped = R::kScaling == Scaling::kGroups || kTokens < 64;
  // So many threads multiply, and each has `kAccumulators`.
  static constexpr int kThreads = (kIsSwapped ? kChannels / V.warp_strips : kTokens) / 16 * 32;
  static constexpr int kAccumulators = kTokens * kChannels / kThreads;
  static constexpr int kWarpStrips = V.warp_strips, kLoaders = V.loaders, kBlockThreads = kThreads + 32 * kLoaders;
  static constexpr int kHeights = kChannels > 128 ? cute::min(kTokens / 8, 8) : kTokens >= 64 ? 4 : 2;
  // The first loaders copy by `cp.async`, and the last one issues the TMA loads.
  static constexpr int kCopiers = kLoaders / 2;
  static constexpr int kBatch = kResidentBlocks == 1 ? kWarpStrips : 1;
  static constexpr bool kIsPersistent = V.is_persistent;
  // A tall tile's accumulators pass through their room beside the ring so many rows at a time. A narrow one takes as
  // few as leave `DirectWriter` enough of it.
  static constexpr bool kIsNarrow = kIsSwapped && kTokens >= 64 && kChannels <= 128;
  static constexpr int kRoomRows = !kIsPersistent ? kTokens : kIsNarrow ? kTokens * 3 / 4 : cute::min(kTokens, 64);
  static constexpr int kAccumulatorBytes = kRoomRows * accumulator_pitch(kChannels) * sizeof(float);
  // A whole warpgroup of loaders can give registers to the others.
  static constexpr bool kMovesRegisters = kLoaders == sm90::kWarpsPerWarpgroup;
  static constexpr int kLoaderRegisters = kTokens > 64 ? 72 : 56,
                       kBlockRegisters = 65536 / kResidentBlocks / kBlockThreads / 8 * 8 * kBlockThreads;
  static constexpr int kConsumerRegisters = (kBlockRegisters - kLoaderRegisters * sm90::kWarpgroup) / kThreads / 8 * 8;

  // Only this variant takes `Plan::first_column`, and only the shortest ones meet a block of one token.
  static constexpr bool kTakesLastStrips = std::is_same_v<R, W8A8> && kTokens == 64 && kChannels == 64;
  static constexpr bool kMayDeferGroups = kTokens == 16 && kChannels == 64;

  static_assert(kLoaders == 2 || kLoaders == 4, "there must be 2 or 4 loaders");
  static_assert(kTokens % 16 == 0 && kTokens <= 128, "tokens must be a multiple of 16, up to 128");
  static_assert(kChannels % 64 == 0 && kChannels <= 256, "channels must be a multiple of 64, up to 256");
};

// Tells whether a block takes only one tile. If so, its accumulators take the ring's place.
template <class Shape>
CUTLASS_HOST_DEVICE bool takes_one_tile(const Params& p) {
  return !Shape::kIsPersistent || p.split.divisor > 1;
}

// Tells whether a block finds its tiles before the PDL wait, and reads only their groups after it.
template <class Shape>
CUTLASS_DEVICE bool defers_groups(const Params& p) {
  return Shape::kMayDeferGroups && p.awaits_groups;
}

}  // namespace jax_cutlass::streamer
