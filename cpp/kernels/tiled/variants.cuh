// Lists the tile shapes that the tiled kernels are compiled for. `jax_cutlass/_cuda/plans/variants.py` has the rows,
// and explains the fields.
#pragma once

#include "kernels/mma/params.cuh"

namespace jax_cutlass::tiled {

using namespace mma;

struct Variant {
  int tokens, channels, depth, stages, token_warps, channel_warps, vector, resident_blocks;
  bool is_quantized, is_tf32, is_compressed;
};

// Starting a block for each tile would take longer than so small a tile does, so blocks take turns at them.
constexpr bool is_tiny(int tokens) { return tokens <= 32; }

inline constexpr Variant kVariants[] = {
#include "variants/tiled.inc"
};

// A shape is a variant with a recipe and an order, as a type with the interface that the loaders know.
template <class R, Order O, Variant V, bool kNativeFp8 = false>
struct Shape {
  using Recipe = R;
  static constexpr Order kOrder = O;
  static constexpr bool kHasFp8Mma = kNativeFp8;
  static constexpr bool kReadsWeightsOnce = false, kWaits = false, kAddsFours = false;
  // A layer whose weights are [n, k] needs other epilogues for each order, and tiny tiles lack the registers.
  static constexpr bool kTakesTransposedLayers = !is_tiny(V.tokens);
  static constexpr int kTokens = V.tokens, kChannels = V.channels, kDepth = V.depth, kStages = V.stages;
  static constexpr int kTokenWarps = V.token_warps, kChannelWarps = V.channel_warps, kVector = V.vector;
  static constexpr int kThreads = 32 * kTokenWarps * kChannelWarps, kResidentBlocks = V.resident_blocks;
  // These give a warp's share of a stage.
  static constexpr int kWarpTokens = kTokens / kTokenWarps, kWarpDepth = kDepth;
  static constexpr int kTokenBlocks = kWarpTokens / 8, kChannelBlocks = kChannels / kChannelWarps / 16;
  static constexpr int kTokenBlockStep = 4;

  static CUTLASS_DEVICE int warp_channel() { return threadIdx.x / 32 % kChannelWarps * kChannelBlocks * 16; }
  static CUTLASS_DEVICE int warp_token() {
    return kTokenWarps > 1 ? threadIdx.x / 32 / kChannelWarps * kWarpTokens : 0;
  }
  static CUTLASS_DEVICE int warp_k() { return 0; }

  static_assert(kWarpTokens % 16 == 0 && kChannels % (16 * kChannelWarps) == 0 && kDepth % 16 == 0,
                "a warp's share must be a multiple of 16 along every dimension");
  static_assert(kChannels >= 64 && kChannels <= 256, "the epilogue takes tiles of 64 to 256 channels");
  static_assert(kStages >= 2, "a ring needs one stage to multiply and at least one to load");
};

}  // namespace jax_cutlass::tiled
