// This is the W4A16 main loop. The weights arrive in fragment order, in two boxes a stage.
#pragma once

#include "kernels/formats/nibble_loop.cuh"
#include "kernels/formats/nibble_maps.h"
#include "kernels/formats/nibbles.cuh"
#include "kernels/persistent/mainloop/scale_channels.cuh"

namespace jax_cutlass::persistent {

template <class R>
struct NibbleWeights {
  using Codec = typename R::Codec;
  static constexpr bool kMayBeTall = true, kNeedsBFloat16 = Codec::kNeedsBFloat16, kSkipsPanels = false;
  static constexpr bool kHasSpareRegisters = false, kCopiesScales = false;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kRowUnit;

  // A panel has a strip of 16 channels for each warp. A strip has two units, and two groups' scales.
  static constexpr int kStrips = kPanel / kUnitChannels, kUnits = kPanel / kUnitDepth;
  static constexpr int kValueBytes = kStrips * kUnits * kUnitBytes, kScales = kStrips * kUnits * kUnitChannels;
  static constexpr int kMostPanels = WideTile::kColumnPanels;
  static constexpr int kScaleOffset = kMostPanels * kValueBytes, kZeroOffset = kScaleOffset + kMostPanels * 4 * kScales;

  NibbleMaps halves[2];
  NibbleScales format;
  PanelChannelScales channel_scales;
  bool gated;

  NibbleWeights(const Product& product, TileLayout layout)
      : format(product.w), channel_scales(product), gated(product.has_halves()) {
    describe_nibbles(halves, product.w, product.w_up, product.has_joined_halves(), product.columns(),
                     {.strips = kStrips * (layout == TileLayout::kWide ? 2 : 1), .units = kUnits, .groups = kUnits});
  }

  class Feeder {
   public:
    static constexpr int kBatchSteps = 1;

    CUTLASS_DEVICE Feeder(const NibbleWeights& weights, const Tile&, const IndexedRows&, int, int)
        : weights_(weights) {}

    template <TileLayout kLayout>
    CUTLASS_DEVICE int bytes(const BlockTile<kLayout>& tile) const {
      return tile.kColumnPanels * (kValueBytes + kScales * (weights_.format.bytes + weights_.format.has_zero_points));
    }

    template <TileLayout kLayout>
    CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, int step, uint8_t* stage, Barrier& barrier) const {
      constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;  // A box has so many.
      const NibbleScales& format = weights_.format;
      const int group = Codec::kUnitIsGroup ? step * kUnits : format.group_of(step * kUnits);
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < 2; ++box) {
        const NibbleMaps& maps = weights_.halves[weights_.gated ? box : 0];
        const int strip = (weights_.gated ? tile.first_column : tile.column(box * kPanels)) / kUnitChannels;
        const Corner values{step * kUnits * kUnitColumns, strip, tile.group};
        const Corner scales{group * kUnitChannels, strip, tile.group};
        tma_load(maps.values, values, stage + box * kPanels * kValueBytes, barrier);
        tma_load(maps.scales, scales, stage + kScaleOffset + box * kPanels * kScales * format.bytes, barrier);
        if (!Codec::kUnitIsGroup && format.has_zero_points) {
          tma_load(maps.zero_points, scales, stage + kZeroOffset + box * kPanels * kScales, barrier);
        }
      }
    }

    CUTLASS_DEVICE void begin_batch(int) const {}
    CUTLASS_DEVICE void write(int, SharedStorage&, int) const {}

   private:
    const NibbleWeights& weights_;
  };

  template <class Element, TileLayout kLayout>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators) const {
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulators) sum = 0;
    const Layout<BlockTile<kLayout>> layout(consumer, gated);
    const auto at_height = [&](auto function) { with_height<kRowUnits, /*kFewestUnits=*/2>(tile, function); };
    NibbleLoop<R, Element, Layout<BlockTile<kLayout>>, StageReader>(format, layout, stages, tile.k_begin, tile.steps())
        .run(accumulators, at_height, at_height);
    if constexpr (Codec::kUnitIsGroup) channel_scales.apply(tile, consumer, accumulators);
  }

 private:
  // This is a `NibbleLayout`. A consumer has a box, or if the boxes are gate and up halves, half of each.
  template <class Block>
  class Layout {
   public:
    static constexpr int kUnits = NibbleWeights::kUnits, kStrips = Block::kPanelsPerConsumer;
    static constexpr int kAccumulatorsPerStrip = kAccumulators / kStrips, kBatch = kStrips, kBuffers = 2;
    static constexpr int kScaleOffset = NibbleWeights::kScaleOffset, kZeroOffset = NibbleWeights::kZeroOffset;
    static constexpr int kCheckedBytes = Block::kColumnPanels * kScales * Codec::kPlainScaleBytes;

    CUTLASS_DEVICE Layout(int consumer, bool gated) {
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kStrips; ++own) {
        const int panel = gated ? 2 * own + consumer : consumer * kStrips + own;
        const int unit = (panel * NibbleWeights::kStrips + threadIdx.x / 32 % kWarpsPerWarpgroup) * kUnits;
        values_[own] = ptx::opaque(unit * kUnitBytes + 8 * lane());
        pairs_[own] = ptx::opaque(unit * kUnitChannels + NibbleScales::own_pair());
      }
    }

    CUTLASS_DEVICE int values(int strip) const { return values_[strip]; }
    CUTLASS_DEVICE int pair(int strip) const { return pairs_[strip]; }
    static CUTLASS_DEVICE int checked() { return kScaleOffset + lane() * (kCheckedBytes / 32); }

    static CUTLASS_DEVICE uint64_t rows(const uint8_t* stage, int slice) {
      return OperandDescriptor<true>::at(ptx::shared_address(stage) + Block::kRowOperandOffset, slice);
    }

   private:
    int values_[kStrips], pairs_[kStrips];
  };
};

}  // namespace jax_cutlass::persistent
