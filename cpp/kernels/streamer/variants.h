// Lists the tile shapes that the `mma.sync` streamer is compiled for. `jax_cutlass/_cuda/plans/variants.py` has the
// rows, and explains the fields.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/mma/order.h"

namespace jax_cutlass::streamer {

using namespace mma;

struct Variant {
  Recipe recipe;
  int tokens, channels, depth, stages, channel_warps, depth_warps, vector;
  bool has_stream_k;
  bool transpose_w;

  constexpr int threads() const { return 32 * channel_warps * depth_warps; }
  constexpr Order order() const { return transpose_w ? Order::kNK : Order::kKN; }

  // Returns how many blocks share a multiprocessor's registers. Without a bound, ptxas spills to fit more than shared
  // memory has room for.
  constexpr int resident_blocks() const {
    if (recipe == kWidenedW4A8) return 256 / threads();  // Hopper has other kernels for it.
#if __CUDA_ARCH__ >= 900
    return (recipe.is_quantized() && has_stream_k ? 384 : 512) / threads();
#else
    return (recipe.is_quantized() ? 256 : 512) / threads();
#endif
  }

  constexpr bool operator==(const Variant&) const = default;
};

constexpr int kMaxTokens = 64, kMaxChannels = 256;
constexpr int kMaxSplit = 8;  // This is the largest cluster that every Hopper GPU runs.

inline constexpr Variant kVariants[] = {
#include "variants/streamer.inc"
};

// Calls `function.template operator()<V>()` for each row of a table.
template <const auto& kTable, class Function>
void for_each_variant(Function function) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    (function.template operator()<kTable[Index]>(), ...);
  }(std::make_index_sequence<std::size(kTable)>());
}

// Tells whether a table has a row for `recipe`. If so, instances/ must instantiate that table's kernels for it.
constexpr bool has_rows(const auto& variants, Recipe recipe) {
  return std::ranges::any_of(variants, [&](const auto& variant) { return variant.recipe == recipe; });
}

}  // namespace jax_cutlass::streamer
