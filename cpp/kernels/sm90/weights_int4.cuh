// INT4 weights against 16-bit `x`. They arrive in fragment order, and wgmma takes them from registers: a consumer
// dequantizes half a stage while the half before it is multiplied.
#pragma once

#include "kernels/common/dequantize.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/product_loader.cuh"

namespace jax_cutlass::sm90 {

struct WeightsInt4 {
  static constexpr bool kMayBeTall = true;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kRowUnit;

  // A panel has a strip of 16 channels for each warp. A strip has two units, and two groups' scales.
  static constexpr int kStrips = kPanel / kInt4Channels, kUnits = kPanel / kInt4Depth;
  static constexpr int kValueBytes = kStrips * kUnits * kInt4UnitBytes, kScales = kStrips * kUnits * kInt4Channels;
  static constexpr int kScaleOffset = kValueBytes, kZeroOffset = kScaleOffset + 4 * kScales;
  static constexpr int kPackedPanelBytes = kZeroOffset + kScales;

  struct Half {
    CUtensorMap values, scales, zero_points;
  };

  Half halves[2];
  Int4Scales format;
  bool gated;

  WeightsInt4(const Factors& factors, int columns, bool gated) : format(factors.quantization), gated(gated) {
    const bool joined = gated && !factors.second_w;
    require(gated || !factors.second_w, "INT4 weights cannot come in parts along k");
    require(!joined || columns % kInt4Channels == 0, "the halves of joined INT4 weights must be multiples of 16 wide");
    auto describe = [&](CUtensorMap Half::* map, const Tensor& first, const Tensor& second, int per_unit) {
      const auto [gate, up] = row_halves(MatrixView::of(first), MatrixView::of(second), joined, columns, kInt4Channels);
      halves[0].*map = make_unswizzled_map(gate, kStrips, kUnits * per_unit);
      halves[1].*map = make_unswizzled_map(up, kStrips, kUnits * per_unit);
    };
    const Quantization& quantization = factors.quantization;
    describe(&Half::values, factors.w, factors.second_w, kInt4UnitBytes / 4);
    describe(&Half::scales, quantization.w_scales[0], quantization.w_scales[1], kInt4Channels);
    describe(&Half::zero_points, quantization.zero_points[0], quantization.zero_points[1], kInt4Channels);
  }

  class Feeder {
   public:
    static constexpr int kRound = 1;

    CUTLASS_DEVICE Feeder(const WeightsInt4& weights, const Tile&, const IndexedRows&, int, int) : weights_(weights) {}

    template <TileLayout kLayout>
    CUTLASS_DEVICE int bytes(const BlockTile<kLayout>& tile) const {
      return tile.kColumnPanels * (kValueBytes + kScales * (weights_.format.bytes + weights_.format.has_zero_points));
    }

    template <TileLayout kLayout>
    CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, int step, uint8_t* stage, Barrier& barrier) const {
      const int first_scale = weights_.format.group_of(step * kUnits) * kInt4Channels;
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < tile.kColumnPanels; ++panel) {
        const Half& half = weights_.halves[panel_source(panel, 0, weights_.gated)];
        const int strip = panel_column(tile, panel, weights_.gated) / kInt4Channels;
        uint8_t* to = stage + panel * kPackedPanelBytes;
        tma_load(half.values, {step * kUnits * kInt4UnitBytes / 4, strip, tile.group}, to, barrier);
        tma_load(half.scales, {first_scale, strip, tile.group}, to + kScaleOffset, barrier);
        if (weights_.format.has_zero_points) {
          tma_load(half.zero_points, {first_scale, strip, tile.group}, to + kZeroOffset, barrier);
        }
      }
    }

    CUTLASS_DEVICE void begin_round(int) const {}
    CUTLASS_DEVICE void write(int, SharedStorage&, int) const {}

   private:
    const WeightsInt4& weights_;
  };

  template <class Element, TileLayout kLayout>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& sums) const {
    with_height<kRowUnits, /*kFewestUnits=*/2>(
        tile, [&]<int kHeight>() { loop<Element, kHeight>(tile, consumer, stages, sums); });
  }

 private:
  using Fragments = uint32_t[2][4];  // A unit's two slices

  // Turns a group's units into fragments.
  template <class Element>
  class Scaler {
   public:
    Scaler() = default;

    // A scale may have more bits than an element. In two parts it keeps them, until the weight is rounded.
    CUTLASS_DEVICE explicit Scaler(const Int4Group<Element>& group) : group_(group) {
      CUTLASS_PRAGMA_UNROLL
      for (int channel = 0; channel < 2; ++channel) {
        const float scale = channel ? group.scales.y : group.scales.x;
        high_[channel] = pack<Element>(scale, scale);
        const float rest = scale - unpack<Element>(high_[channel]).x;
        low_[channel] = pack<Element>(rest, rest);
      }
    }

    CUTLASS_DEVICE void dequantize(uint2 words, Fragments& to) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        const auto centred = group_.centred(i < 4 ? words.x : words.y, i % 4);
        const auto low = __hmul2(centred, as_pair<Element>(low_[i % 2]));
        to[i / 4][i % 4] = as_word(__hfma2(centred, as_pair<Element>(high_[i % 2]), low));
        cute::warpgroup_fence_operand(to[i / 4][i % 4]);
      }
    }

   private:
    Int4Group<Element> group_;
    uint32_t high_[2], low_[2];
  };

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

    Fragments weights[kUnits][kPanels];
    Scaler<Element> scalers[kPanels];
    auto prepare = [&](const uint8_t* stage, int unit, bool new_group) {
      auto panel = [&](int own) { return stage + (consumer * kPanels + own) * kPackedPanelBytes; };
      uint2 words[kPanels];
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kPanels; ++own) {
        words[own] = reinterpret_cast<const uint2*>(panel(own) + (strip * kUnits + unit) * kInt4UnitBytes)[lane()];
      }
      if (new_group) {
        const int pair = (strip * kUnits + unit) * kInt4Channels + Int4Scales::own_pair();
        CUTLASS_PRAGMA_UNROLL
        for (int own = 0; own < kPanels; ++own) {
          scalers[own] = Scaler<Element>(
              {format, panel(own) + kScaleOffset + pair * format.bytes, panel(own) + kZeroOffset + pair});
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int own = 0; own < kPanels; ++own) scalers[own].dequantize(words[own], weights[unit][own]);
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

}  // namespace jax_cutlass::sm90
