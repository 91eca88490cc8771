// The tile shapes that the tiled kernels are compiled for. `jax_cutlass/_cuda/tiled_plan.py` chooses among them.
#pragma once

#include "kernels/mma/params.cuh"

namespace jax_cutlass::tiled {

using namespace mma;

struct Variant {
  int tokens, channels;  // The rows and columns of a tile of the output
  int depth;             // Elements of k in a stage
  int stages;
  int token_warps, channel_warps;
  int vector;           // Elements in one load: 8, or 1 for rows that do not start on 16-byte boundaries
  int resident_blocks;  // How many share a multiprocessor's registers
};

// Starting a block for each tile would take longer than so small a tile does, so blocks take turns at them.
constexpr bool is_tiny(int tokens) { return tokens <= 32; }

// clang-format off
inline constexpr Variant kVariants[] = {
    // tokens channels depth stages token_warps channel_warps vector resident_blocks
    {16,      64,      16,   4,     1,          2,            8,     12},
    {32,      64,      16,   4,     1,          2,            8,     10},
    {64,      64,      32,   4,     2,          2,            8,     4},
    {128,     128,     32,   4,     2,          2,            8,     2},
    {128,     256,     32,   4,     2,          4,            8,     1},
    {16,      64,      16,   2,     1,          2,            1,     6},
    {64,      64,      32,   2,     2,          2,            1,     3},
};
inline constexpr Variant kQuantizedVariant =
    {128,     128,     128,  2,     2,          4,            8,     1};
// clang-format on

// A variant for one format as a type, with the interface that the loaders know.
template <Pairing F, Variant V>
struct Shape {
  static constexpr Pairing kPairing = F;
  static constexpr bool kIs16Bit = F == Pairing::kKN || F == Pairing::kNK || F == Pairing::kOuter;
  static constexpr bool kReadsWeightsOnce = false, kAddsFours = false;
  static constexpr int kTokens = V.tokens, kChannels = V.channels, kDepth = V.depth, kStages = V.stages;
  static constexpr int kTokenWarps = V.token_warps, kChannelWarps = V.channel_warps, kVector = V.vector;
  static constexpr int kThreads = 32 * kTokenWarps * kChannelWarps, kResidentBlocks = V.resident_blocks;
  // A warp's share of a stage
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
