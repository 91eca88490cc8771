// Multiplies a consumer's accumulators by their channels' scales, where the channels lie on wgmma's M side.
#pragma once

#include "kernels/formats/channel_scales.cuh"
#include "kernels/persistent/mainloop/product_loader.cuh"

namespace jax_cutlass::persistent {

struct PanelChannelScales {
  ChannelScales halves[2];
  bool gated;

  explicit PanelChannelScales(const Product& product)
      : halves{ChannelScales(product.w), ChannelScales(product.up_w(), product.first_up_channel())},
        gated(product.has_halves()) {}

  template <TileLayout kLayout>
  CUTLASS_DEVICE void apply(const BlockTile<kLayout>& tile, int consumer, Accumulators& accumulators) const {
    if (!halves[0]) return;
    constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
    float scales[kPanels][2];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kPanels; ++i) {
      const int panel = consumer * kPanels + i / 2,
                channel = threadIdx.x % kWarpgroup / 32 * 16 + i % 2 * 8 + lane() / 4;
      scales[i / 2][i % 2] =
          halves[panel_source(panel, 0, gated)].load(tile.group, panel_column(tile, panel, gated) + channel);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kAccumulators; ++i) accumulators[i] *= scales[i / (kAccumulators / kPanels)][i / 2 % 2];
  }
};

}  // namespace jax_cutlass::persistent
