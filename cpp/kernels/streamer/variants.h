// The tile shapes that the streamer is compiled for. `jax_cutlass/_cuda/streamer_variants.py` has a copy.
#pragma once

#include "kernels/mma/pairing.h"

namespace jax_cutlass::streamer {

using namespace mma;

struct Variant {
  Pairing pairing;
  int tokens;         // Rows of x in a tile.
  int channels;       // Columns of the product in a tile.
  int depth;          // Elements of k in a stage.
  int stages;         // Stages in the ring. All but one are in flight at a time.
  int channel_warps;  // Warps that share out a tile's channels...
  int depth_warps;    // ...times warps that share out a stage's depth.
  int vector;         // Elements in one load: 8, or 1 for rows that do not start on 16-byte boundaries.

  constexpr int threads() const { return 32 * channel_warps * depth_warps; }
  constexpr bool is_quantized() const { return pairing != Pairing::kKN && pairing != Pairing::kNK; }

  // Stream-K's loop and dequantizing together need more than 128 registers, which a large block cannot spare.
  constexpr bool has_stream_k() const { return !is_quantized() || threads() <= 128; }

  // How many blocks share a multiprocessor's registers. Without a bound, ptxas spills to fit more than shared memory
  // has room for.
  constexpr int resident_blocks() const {
#if __CUDA_ARCH__ >= 900
    return (is_quantized() && has_stream_k() ? 384 : 512) / threads();
#else
    return (is_quantized() ? 256 : 512) / threads();
#endif
  }

  constexpr bool operator==(const Variant&) const = default;
};

constexpr int kMaxTokens = 64, kMaxChannels = 256;
constexpr int kMaxSplit = 8;  // The largest cluster that every Hopper GPU runs

// clang-format off
inline constexpr Variant kVariants[] = {
    // format          tokens channels depth stages channel_warps depth_warps vector
    {Pairing::kKN,      16,    32,      256,  4,      2,            4,          8},
    {Pairing::kKN,      16,    64,      128,  4,      2,            4,          8},
    {Pairing::kKN,      16,    128,     64,   4,      4,            1,          8},
    {Pairing::kKN,      32,    64,      128,  4,      2,            4,          8},
    {Pairing::kKN,      32,    128,     64,   4,      4,            2,          8},
    {Pairing::kKN,      64,    128,     64,   4,      4,            2,          8},
    {Pairing::kKN,      32,    64,      64,   2,      4,            2,          1},
    {Pairing::kNK,      16,    32,      128,  6,      1,            4,          8},
    {Pairing::kNK,      16,    128,     64,   4,      4,            1,          8},
    {Pairing::kNK,      32,    64,      128,  4,      2,            4,          8},
    {Pairing::kNK,      32,    128,     64,   4,      4,            2,          8},
    {Pairing::kNK,      64,    128,     64,   4,      4,            2,          8},
    {Pairing::kNK,      32,    64,      64,   2,      4,            2,          1},
    {Pairing::kFp8,     16,    64,      128,  4,     2,            2,          8},
    {Pairing::kFp8,     16,    64,      256,  4,     4,            2,          8},
    {Pairing::kFp8,     32,    64,      128,  4,     2,            2,          8},
    {Pairing::kFp8Both, 16,    64,      128,  5,     2,            2,          8},
    {Pairing::kFp8Both, 32,    64,      128,  4,     2,            2,          8},
    {Pairing::kInt4,    16,    64,      256,  3,     2,            2,          8},
    {Pairing::kInt4,    32,    128,     128,  3,     4,            1,          8},
};
// clang-format on

// Hopper's variants for quantized weights. See wgmma/.
struct WgmmaVariant {
  Pairing pairing;
  int tokens, channels, depth;
  int resident_blocks;  // At most so many share a multiprocessor.
};

// clang-format off
inline constexpr WgmmaVariant kWgmmaVariants[] = {
    // format          tokens channels depth resident_blocks
    {Pairing::kFp8Both, 16,    64,      128,  3},
    {Pairing::kFp8Both, 32,    64,      128,  3},
    {Pairing::kFp8Both, 64,    64,      128,  2},
    {Pairing::kFp8Both, 128,   64,      128,  2},
    {Pairing::kFp8Both, 128,   128,     128,  1},
    {Pairing::kInt4,    16,    64,      128,  4},
    {Pairing::kInt4,    16,    128,     256,  2},
    {Pairing::kInt4,    32,    64,      128,  4},
    {Pairing::kInt4,    64,    128,     128,  2},
    {Pairing::kInt4,    128,   128,     128,  1},
};
// clang-format on

}  // namespace jax_cutlass::streamer
