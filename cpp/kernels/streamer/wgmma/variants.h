// Lists the tile shapes that the wgmma streamer is compiled for, as ../variants.h does for the other.
#pragma once

#include "kernels/streamer/variants.h"

namespace jax_cutlass::streamer {

struct WgmmaVariant {
  Recipe recipe;
  int tokens, channels, depth, resident_blocks;
  bool is_persistent;
  int warp_strips, loaders;
  bool has_fp4_in_float16;
};

inline constexpr WgmmaVariant kWgmmaVariants[] = {
#include "variants/wgmma.inc"
};

}  // namespace jax_cutlass::streamer
