// The same table as ../variants.h, for the wgmma kernel.
#pragma once

#include "kernels/streamer/variants.h"

namespace jax_cutlass::streamer {

struct WgmmaVariant {
  Recipe recipe;
  int tokens, channels, depth, resident_blocks;
  bool is_persistent;
  int warp_strips, loaders;
};

inline constexpr WgmmaVariant kWgmmaVariants[] = {
#include "variants/wgmma.inc"
};

}  // namespace jax_cutlass::streamer
