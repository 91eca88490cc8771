// Turns 4-bit values into the fragments that wgmma takes from registers.
#pragma once

#include "kernels/arch/wgmma.cuh"

namespace jax_cutlass::sm90 {

using UnitFragments = uint32_t[2][4];  // A unit's two slices

// `weights(word, i)` is a codec's scaler.
template <class Weights>
CUTLASS_DEVICE void to_fragments(const Weights& weights, uint2 words, UnitFragments& to) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 8; ++i) {
    to[i / 4][i % 4] = as_word(weights(i < 4 ? words.x : words.y, i));
    cute::warpgroup_fence_operand(to[i / 4][i % 4]);
  }
}

}  // namespace jax_cutlass::sm90
