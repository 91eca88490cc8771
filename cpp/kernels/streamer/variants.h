// The tile shapes that the streamer is compiled for. `jax_cutlass/_cuda/plans/variants.py` has the rows, and
// explains the fields.
#pragma once

#include "kernels/mma/pairing.h"

namespace jax_cutlass::streamer {

using namespace mma;

struct Variant {
  Pairing pairing;
  int tokens, channels, depth, stages, channel_warps, depth_warps, vector;
  bool has_stream_k;

  constexpr int threads() const { return 32 * channel_warps * depth_warps; }
  constexpr bool is_quantized() const { return !is_16_bit(pairing); }

  // How many blocks share a multiprocessor's registers. Without a bound, ptxas spills to fit more than shared memory
  // has room for.
  constexpr int resident_blocks() const {
#if __CUDA_ARCH__ >= 900
    return (is_quantized() && has_stream_k ? 384 : 512) / threads();
#else
    return (is_quantized() ? 256 : 512) / threads();
#endif
  }

  constexpr bool operator==(const Variant&) const = default;
};

constexpr int kMaxTokens = 64, kMaxChannels = 256;
constexpr int kMaxSplit = 8;  // The largest cluster that every Hopper GPU runs

inline constexpr Variant kVariants[] = {
#include "variants/streamer.inc"
};

}  // namespace jax_cutlass::streamer
