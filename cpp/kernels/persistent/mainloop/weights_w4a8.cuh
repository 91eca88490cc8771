// This is the persistent kernel's side of W4A8. The stages are those of W4A16, but twice as deep.
//
// Decoding sets the pace, and a wide tile would decode twice as much for each row. So tiles are always tall, and the
// kernel that rounds the rows has gathered them.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/formats/w4a8_loop.cuh"
#include "kernels/persistent/mainloop/weights_nibbles.cuh"

namespace jax_cutlass::persistent {

// The main loop has no registers for the rows' scales, so they wait where the epilogue later has its own factors.
// Every epilogue passes a barrier before it writes those, and another after it has read them.
struct SharedRowScales {
  const W4A8Factors& factors;
  const W4A8Tile& tile;
  SharedStorage& shared;
  int consumer;

  CUTLASS_DEVICE void start() const {
    const int thread = ptx::opaque(threadIdx.x) % kWarpgroup;
    for (int row : {thread, thread + kWarpgroup}) {
      ptx::copy_word_async(ptx::shared_address(&shared.row_factors[consumer][row]),
                           factors.x_scales + tile.source(factors, row), true);
    }
    cute::cp_async_fence();
  }

  CUTLASS_DEVICE void finish() const {
    cute::cp_async_wait<0>();
    ptx::sync(1 + consumer, kWarpgroup);
  }

  CUTLASS_DEVICE float2 pair(int row) const {
    return *reinterpret_cast<const float2*>(&shared.row_factors[consumer][row + lane() % 4 * 2]);
  }
};

template <class Codec>
struct W4A8Weights : NibbleWeights<W4A8<Codec>> {
  using Stages = NibbleWeights<W4A8<Codec>>;
  static constexpr bool kIsAlwaysTall = true, kFillsRegisters = true;
  static constexpr int kRowGrain = kRowUnit / 2;

  W4A8Factors factors;

  W4A8Weights(const Product& product, TileLayout layout)
      : Stages(product, layout),
        factors(product.x, product.w, product.up_w(), product.first_up_channel(), /*gather=*/{}) {}

  int tile_rows() const {
    return std::is_same_v<Codec, Int4> && has_long_groups(this->format) ? kLongGroupRows : kTileSide;
  }

  template <class Element, TileLayout kLayout>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators) const {
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulators) sum = 0;
    const bool gated = this->gated;
    const typename Stages::template Layout<BlockTile<kLayout>> layout(consumer, gated, this->overflow, tile.group);
    const auto place_of = [&](int warp, int) {
      return StripPlace{panel_source(consumer, 0, gated),
                        panel_column(tile, consumer, gated) / kUnitChannels + warp % kWarpsPerWarpgroup};
    };
    const W4A8Tile own{tile.group, tile.first_row, tile.rows, tile.k_begin, tile.steps()};
    StagesAhead ahead(stages);
    SharedRowScales row_scales{factors, own, stages.shared, consumer};
    W4A8Loop<Codec, Element, decltype(layout), StagesAhead>(factors, this->format, layout, ahead, own)
        .run(accumulators, row_scales, place_of);
    if constexpr (std::is_same_v<Codec, Nvfp4>) this->channel_scales.apply(tile, consumer, accumulators);
  }
};

}  // namespace jax_cutlass::persistent
