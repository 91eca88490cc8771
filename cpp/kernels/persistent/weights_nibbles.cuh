// 4-bit weights against 16-bit `x`. They arrive in fragment order, and wgmma takes them from registers: a consumer
// dequantizes half a stage while the half before it is multiplied.
#pragma once

#include "kernels/formats/nibble_fragments.cuh"
#include "kernels/formats/nibble_maps.h"
#include "kernels/formats/nibbles.cuh"
#include "kernels/persistent/scale_channels.cuh"

namespace jax_cutlass::persistent {

template <class Codec>
struct NibbleWeights {
  static constexpr bool kMayBeTall = true, kNeedsBFloat16 = Codec::kNeedsBFloat16;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kRowUnit;

  // A panel has a strip of 16 channels for each warp. A strip has two units, and two groups' scales.
  static constexpr int kStrips = kPanel / kUnitChannels, kUnits = kPanel / kUnitDepth;
  static constexpr int kValueBytes = kStrips * kUnits * kUnitBytes, kScales = kStrips * kUnits * kUnitChannels;
  static constexpr int kScaleOffset = kValueBytes, kZeroOffset = kScaleOffset + 4 * kScales;
  static constexpr int kPackedPanelBytes = kZeroOffset + kScales;

  NibbleMaps halves[2];
  NibbleScales format;
  PanelChannelScales channel_scales;
  bool gated;

  explicit NibbleWeights(const Product& product)
      : format(product.w), channel_scales(product), gated(product.has_halves()) {
    describe_nibbles(halves, product.w, product.w_up, product.has_joined_halves(), product.columns(),
                     {.strips = kStrips, .units = kUnits, .groups = kUnits});
  }

  class Feeder {
   public:
    static constexpr int kRound = 1;

    CUTLASS_DEVICE Feeder(const NibbleWeights& weights, const Tile&, const IndexedRows&, int, int)
        : weights_(weights) {}

    template <TileLayout kLayout>
    CUTLASS_DEVICE int bytes(const BlockTile<kLayout>& tile) const {
      return tile.kColumnPanels * (kValueBytes + kScales * (weights_.format.bytes + weights_.format.has_zero_points));
    }

    template <TileLayout kLayout>
    CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, int step, uint8_t* stage, Barrier& barrier) const {
      const int first_scale = weights_.format.group_of(step * kUnits) * kUnitChannels;
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < tile.kColumnPanels; ++panel) {
        const NibbleMaps& half = weights_.halves[panel_source(panel, 0, weights_.gated)];
        const int strip = panel_column(tile, panel, weights_.gated) / kUnitChannels;
        uint8_t* to = stage + panel * kPackedPanelBytes;
        tma_load(half.values, {step * kUnits * kUnitColumns, strip, tile.group}, to, barrier);
        tma_load(half.scales, {first_scale, strip, tile.group}, to + kScaleOffset, barrier);
        if (weights_.format.has_zero_points) {
          tma_load(half.zero_points, {first_scale, strip, tile.group}, to + kZeroOffset, barrier);
        }
      }
    }

    CUTLASS_DEVICE void begin_round(int) const {}
    CUTLASS_DEVICE void write(int, SharedStorage&, int) const {}

   private:
    const NibbleWeights& weights_;
  };

  template <class Element, TileLayout kLayout>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& sums) const {
    with_height<kRowUnits, /*kFewestUnits=*/2>(
        tile, [&]<int kHeight>() { loop<Element, kHeight>(tile, consumer, stages, sums); });
    if constexpr (Codec::kUnitIsGroup) channel_scales.apply(tile, consumer, sums);
  }

 private:
  template <class Element, int kHeight, class Block>
  CUTLASS_DEVICE void loop(const Block& tile, int consumer, StageReader& stages, Accumulators& sums) const {
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<kSlice>>;
    using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
    constexpr int kPanels = Block::kPanelsPerConsumer;
    auto pin_sums = [&] {
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kPanels; ++own) pin<kHeight / 2>(sums + own * kAccumulators / kPanels);
    };
    const int strip = uniform(threadIdx.x / 32 % kWarpsPerWarpgroup), steps = tile.steps();
    uint32_t in_group = uint32_t(tile.k_begin * kUnits) % format.units_per_group;  // Units before the next one

    UnitFragments weights[kUnits][kPanels];
    using Scaler = typename Codec::template Scaler<Element>;
    Scaler scalers[kPanels];
    auto prepare = [&](const uint8_t* stage, int unit, bool new_group) {
      auto panel = [&](int own) { return stage + (consumer * kPanels + own) * kPackedPanelBytes; };
      uint2 words[kPanels];
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kPanels; ++own) {
        words[own] = reinterpret_cast<const uint2*>(panel(own) + (strip * kUnits + unit) * kUnitBytes)[lane()];
      }
      if (Codec::kUnitIsGroup || new_group) {
        const int pair = (strip * kUnits + unit) * kUnitChannels + NibbleScales::own_pair();
        CUTLASS_PRAGMA_UNROLL
        for (int own = 0; own < kPanels; ++own) {
          scalers[own] =
              Scaler(format, panel(own) + kScaleOffset + pair * format.bytes, panel(own) + kZeroOffset + pair);
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kPanels; ++own) to_fragments(scalers[own], words[own], weights[unit][own]);
      in_group = in_group + 1 == format.units_per_group ? 0 : in_group + 1;
    };
    auto start = [&](const uint8_t* stage, int unit, bool adds) {
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kPanels; ++i) {
        const int own = i % kPanels, slice = i / kPanels;
        const uint32_t* a = weights[unit][own][slice];
        const uint32_t rows = ptx::shared_address(stage) + Block::kRowOperandOffset;
        wgmma<Mma, kHeight>(sums + own * kAccumulators / kPanels, adds || slice > 0, a[0], a[1], a[2], a[3],
                            OperandDescriptor<true>::at(rows, 2 * unit + slice));
      }
      cute::warpgroup_commit_batch();
    };

    const uint8_t* stage = stages.wait();
    prepare(stage, 0, true);
    int step = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      pin_sums();
      start(stage, 0, step > 0);
      prepare(stage, 1, in_group == 0);
      start(stage, 1, true);
      const bool more = ++step < steps;
      if (more) stage = stages.wait();
      cute::warpgroup_wait<1>();
      prepare(stage, 0, in_group == 0);
      // The other consumer fills the gap. With a wgmma in flight from one pass to the next, ptxas would serialise them.
      cute::warpgroup_wait<0>();
      pin_sums();
      stages.release(more);
      __syncwarp();  // Without it, ptxas takes the whole kernel for divergent.
    } while (step < steps);
  }
};

}  // namespace jax_cutlass::persistent
