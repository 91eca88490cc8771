// This is the persistent kernel's side of W4A8. The stages are those of W4A16, but twice as deep.
//
// Every instruction that decodes takes time from the tensor cores, and a wide tile would decode twice as much for each
// row. So tiles are always tall, and the kernel that rounds the rows has gathered them.
#pragma once

#include "kernels/formats/w4a8_loop.cuh"
#include "kernels/persistent/mainloop/weights_nibbles.cuh"

namespace jax_cutlass::persistent {

template <class Codec>
struct W4A8Weights : NibbleWeights<W4A8<Codec>> {
  using Stages = NibbleWeights<W4A8<Codec>>;
  static constexpr bool kIsAlwaysTall = true, kHasSpareRegisters = true;

  W4A8Factors factors;

  W4A8Weights(const Product& product, TileLayout layout)
      : Stages(product, layout),
        factors(product.x, product.w, product.up_w(), product.first_up_channel(), /*gather=*/{}) {}

  template <class Element, TileLayout kLayout, class Meanwhile = DoNothing>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators, Meanwhile meanwhile = {}) const {
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulators) sum = 0;
    const bool gated = this->gated;
    const typename Stages::template Layout<BlockTile<kLayout>> layout(consumer, gated, this->overflow, tile.group);
    const auto place_of = [&](int warp, int) {
      return StripPlace{panel_source(consumer, 0, gated),
                        panel_column(tile, consumer, gated) / kUnitChannels + warp % kWarpsPerWarpgroup};
    };

    // Under a `Stagger`, the first consumer signals at its last step, for which the second waits some steps earlier.
    const int steps = tile.steps();
    const int meeting = stages.stagger.suits(steps) ? steps - 1 - consumer * stages.stagger.lead : -1;
    const auto at_step = [&](int step) {
      meanwhile(step);
      if (step != meeting) return;
      if (consumer > 0) stages.shared.leader_done.wait(stages.stagger.count++);
      if (consumer == 0 && lane() == 0) stages.shared.leader_done.arrive();
      __syncwarp();
    };
    W4A8Loop<Codec, Element, decltype(layout), StageReader, Stages::kRowUnits, /*kTakesLongGroups=*/true>(
        factors, this->format, layout, stages, {tile.group, tile.first_row, tile.rows, tile.k_begin, steps})
        .run(accumulators, place_of, at_step);
    if constexpr (std::is_same_v<Codec, Nvfp4>) this->channel_scales.apply(tile, consumer, accumulators);
  }
};

}  // namespace jax_cutlass::persistent
