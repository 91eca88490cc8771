// This is the main loop for packed weights. They arrive in fragment order, in two boxes a stage.
#pragma once

#include "kernels/formats/block_loop.cuh"
#include "kernels/formats/nibble_loop.cuh"
#include "kernels/formats/nibble_maps.h"
#include "kernels/formats/nibbles.cuh"
#include "kernels/persistent/mainloop/scale_channels.cuh"

namespace jax_cutlass::persistent {

template <class R>
struct NibbleWeights {
  using Codec = typename R::Codec;
  static constexpr bool kMayBeTall = true, kNeedsBFloat16 = Codec::kNeedsBFloat16, kSkipsPanels = false;
  static constexpr bool kHasSpareRegisters = false, kCopiesScales = false, kIsFp4InFloat16 = kIsInFloat16<Codec>;
  static constexpr bool kIsAlwaysTall = kIsFp4InFloat16;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = BlockCodec<Codec> ? kRowUnit / 2 : kRowUnit;
  using UpdateMma = SwappedUpdateMma;

  // A panel has a strip of 16 channels for each warp. A strip has a line of x's units, each with up to a group.
  static constexpr int kStrips = kPanel / kUnitChannels, kUnits = kLineBytes / R::kXBytes / kUnitDepth;
  static constexpr int kGroupUnits = kFixedGroupUnits<Codec>, kGroups = kUnits / cute::max(kGroupUnits, 1);
  static constexpr int kUnitPitch = R::kPlanes * kUnitBytes;
  static constexpr int kValueBytes = kStrips * kUnits * kUnitPitch, kScales = kStrips * kGroups * kUnitChannels;
  template <class Block>
  static constexpr int kScaleOffset = Block::kColumnPanels * kValueBytes;
  template <class Block>
  static constexpr int kZeroOffset = kScaleOffset<Block> + Block::kColumnPanels * 4 * kScales;

  NibbleMaps halves[2];
  NibbleScales format;
  PanelChannelScales channel_scales;
  bool gated;
  OverflowLists overflow;

  NibbleWeights(const Product& product, TileLayout layout)
      : format(product.w), channel_scales(product), gated(product.has_halves()), overflow(product.w, product.up_w()) {
    describe_nibbles(halves, product.w, product.w_up, product.has_joined_halves(), product.columns(),
                     {.strips = kStrips * (layout == TileLayout::kWide ? 2 : 1), .units = kUnits, .groups = kGroups});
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
      using Block = BlockTile<kLayout>;
      constexpr int kPanels = Block::kPanelsPerConsumer;  // A box has so many.
      // A wide tile's blocks need the same weights. If those are many bytes, each loads one box for both.
      constexpr bool kShares = Block::kWide && R::kPlanes > 1;
      const NibbleScales& format = weights_.format;
      const int group = kGroupUnits ? step * kGroups : format.group_of(step * kUnits);
      CUTLASS_PRAGMA_UNROLL
      for (int turn = 0; turn < (kShares ? 1 : 2); ++turn) {
        const int box = kShares ? tile.rank : turn;
        const NibbleMaps& maps = weights_.halves[weights_.gated ? box : 0];
        const int strip = (weights_.gated ? tile.gated_column(0) : tile.column(box * kPanels)) / kUnitChannels;
        const Corner values{step * kUnits * R::kPlanes * kUnitColumns, strip, tile.group};
        const Corner scales{group * kUnitChannels, strip, tile.group};
        tma_load(maps.values, values, stage + box * kPanels * kValueBytes, barrier, kShares);
        tma_load(maps.scales, scales, stage + kScaleOffset<Block> + box * kPanels * kScales * format.bytes, barrier,
                 kShares);
        if (!kGroupUnits && format.has_zero_points) {
          tma_load(maps.zero_points, scales, stage + kZeroOffset<Block> + box * kPanels * kScales, barrier);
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
    const Layout<BlockTile<kLayout>> layout(consumer, gated, overflow, tile.group);
    if constexpr (BlockCodec<Codec>) {
      BlockLoop<R, Layout<BlockTile<kLayout>>> loop(layout);
      with_height<kRowUnits, /*kFewestUnits=*/2>(tile, [&]<int kHeight>() __attribute__((always_inline)) {
        // As with 16-bit weights, tall tiles leave out half a unit if they can.
        using Block = BlockTile<kLayout>;
        if constexpr (constexpr int kLess = kHeight - Block::kHeightPerUnit / 2; 2 * kLess > Block::kMaxHeight) {
          if (tile.share() == kLess) return loop.template run<kLess>(stages, tile.steps(), accumulators);
        }
        loop.template run<kHeight>(stages, tile.steps(), accumulators);
      });
    } else {
      const auto at_height = [&](auto function) { with_height<kRowUnits, /*kFewestUnits=*/2>(tile, function); };
      NibbleLoop<R, Element, Layout<BlockTile<kLayout>>, StageReader>(format, layout, stages, tile.k_begin,
                                                                      tile.steps())
          .run(accumulators, at_height, at_height);
    }
    if constexpr (Codec::kUnitIsGroup) channel_scales.apply(tile, consumer, accumulators);
  }

 protected:
  // This is a `NibbleLayout`. A consumer has a box, or if the boxes are gate and up halves, half of each.
  template <class Block>
  class Layout {
   public:
    static constexpr int kUnits = NibbleWeights::kUnits, kStrips = Block::kPanelsPerConsumer;
    static constexpr int kAccumulatorsPerStrip = kAccumulators / kStrips, kBatch = kStrips, kBuffers = 2;
    static constexpr int kScaleOffset = NibbleWeights::kScaleOffset<Block>,
                         kZeroOffset = NibbleWeights::kZeroOffset<Block>;
    static constexpr int kCheckedBytes = Block::kColumnPanels * kScales * Codec::kPlainScaleBytes;

    CUTLASS_DEVICE Layout(int consumer, bool gated, const OverflowLists& overflow, int group)
        : group_(group), overflow_(overflow) {
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kStrips; ++own) {
        const int panel = gated ? 2 * own + consumer : consumer * kStrips + own;
        const int strip = panel * NibbleWeights::kStrips + threadIdx.x / 32 % kWarpsPerWarpgroup;
        values_[own] = ptx::opaque(strip * kUnits * kUnitPitch + 8 * lane());
        pairs_[own] = ptx::opaque(strip * kGroups * kUnitChannels + NibbleScales::own_pair());
      }
    }

    CUTLASS_DEVICE int values(int strip) const { return values_[strip]; }
    static CUTLASS_DEVICE int unit(int unit) { return unit * kUnitPitch; }
    CUTLASS_DEVICE OverflowList overflow(int strip) const { return overflow_.of(strip, group_); }
    CUTLASS_DEVICE int pair(int strip) const { return pairs_[strip]; }
    static CUTLASS_DEVICE int checked() { return kScaleOffset + lane() * (kCheckedBytes / 32); }

    static CUTLASS_DEVICE uint64_t rows(const uint8_t* stage, int slice) {
      return OperandDescriptor<true>::at(ptx::shared_address(stage) + Block::kRowOperandOffset, slice);
    }

   private:
    int values_[kStrips], pairs_[kStrips], group_;
    const OverflowLists& overflow_;
  };
};

}  // namespace jax_cutlass::persistent
