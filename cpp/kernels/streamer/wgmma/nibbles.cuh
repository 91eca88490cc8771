// 4-bit weights, which wgmma takes from registers, against 16-bit tokens. Dequantizing limits this loop, so the common
// kinds of scales each have their own.
#pragma once

#include "kernels/formats/nibble_fragments.cuh"
#include "kernels/formats/nibble_maps.h"
#include "kernels/formats/nibbles.cuh"
#include "kernels/streamer/wgmma/tokens.cuh"

namespace jax_cutlass::streamer {

template <class Shape, class Codec>
struct StreamedNibbles {
  using Tokens = TokenLoader<Shape::kTokens, Shape::kDepth, 2>;
  static constexpr int kUnits = Shape::kDepth / kUnitDepth, kStrips = Shape::kChannels / kUnitChannels;
  static constexpr int kRunUnits = 4, kRuns = kUnits / kRunUnits;  // A run's fragments are in registers together.
  // After the values there is room for the widest scale, and a zero point, for every unit.
  static constexpr int kValueBytes = kStrips * kUnits * kUnitBytes, kScales = kStrips * kUnits * kUnitChannels;
  static constexpr int kScaleOffset = Tokens::kBytes + kValueBytes,
                       kZeroOffset = kScaleOffset + Codec::kMostScaleBytes * kScales;
  static constexpr int kStageBytes =
      ceil_div(kZeroOffset + (Codec::kUnitIsGroup ? 0 : kScales), kStageAlignment) * kStageAlignment;
  // Half of a stage's zero points must fill 128 bytes, for TMA.
  static constexpr int kFewestGroups = cute::max(2 * 128 / Shape::kChannels, kRuns);

  sm90::NibbleMaps halves[2];
  int groups;       // Those whose scales a stage gets
  int scale_count;  // In a stage

  // Whether no group ends inside a run.
  static CUTLASS_HOST_DEVICE bool has_long_groups(const NibbleScales& format) {
    return format.units_per_group % kRunUnits == 0;
  }

  StreamedNibbles(const Product& product, const Params& p)
      : groups(has_long_groups(p.nibbles.format) ? kFewestGroups : kUnits), scale_count(kScales / kUnits * groups) {
    sm90::describe_nibbles(halves, product.w, product.w_up, product.has_joined_halves(), p.n,
                           {.strips = kStrips >> p.gated, .units = kUnits, .groups = groups});
  }

  CUTLASS_DEVICE void prefetch(const Params& p) const {
    for (int half = 0; half <= p.gated; ++half) {
      cute::prefetch_tma_descriptor(&halves[half].values);
      cute::prefetch_tma_descriptor(&halves[half].scales);
    }
  }

  class Loader {
   public:
    CUTLASS_DEVICE Loader(const StreamedNibbles& weights, const Params& p, const Tile& tile, const Tokens&)
        : weights_(weights), p_(p), tile_(tile) {}

    CUTLASS_DEVICE int box_bytes() const {
      return kValueBytes + weights_.scale_count * (p_.nibbles.format.bytes + p_.nibbles.format.has_zero_points);
    }

    CUTLASS_DEVICE void load_boxes(int step, uint8_t* stage, Barrier& barrier) const {
      const NibbleScales& format = p_.nibbles.format;
      const int strip = tile_.strip * (kStrips >> p_.gated);
      const sm90::Corner values{step * kUnits * sm90::kUnitColumns, strip, tile_.group};
      const sm90::Corner scales{format.group_of(step * kUnits) * kUnitChannels, strip, tile_.group};
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half > p_.gated) break;
        const sm90::NibbleMaps& maps = weights_.halves[half];
        const int before = half * (weights_.scale_count >> 1);
        sm90::tma_load_once(maps.values, values, stage + Tokens::kBytes + half * kValueBytes / 2, barrier);
        sm90::tma_load(maps.scales, scales, stage + kScaleOffset + before * format.bytes, barrier);
        if (format.has_zero_points) sm90::tma_load(maps.zero_points, scales, stage + kZeroOffset + before, barrier);
      }
    }

    CUTLASS_DEVICE void copy(int, uint8_t*) const {}

   private:
    const StreamedNibbles& weights_;
    const Params& p_;
    const Tile& tile_;
  };

  template <class Element, class Ring>
  CUTLASS_DEVICE void multiply(const Params& p, const Tile& tile, const Piece& piece, Ring& ring, float* sums) const {
    const NibbleScales& format = p.nibbles.format;
    // A tall tile multiplies only as many rows as it has, so that it also suits a group that turns out to be small.
    const auto with_height = [&](auto function) {
      if constexpr (Shape::kTokens >= 64) {
        if (4 * tile.rows <= Shape::kTokens) return function(Consumer<Element, Shape::kTokens / 4>(format, groups));
      }
      if (2 * tile.rows <= Shape::kTokens) return function(Consumer<Element, Shape::kTokens / 2>(format, groups));
      if constexpr (Shape::kTokens >= 64) {
        constexpr int kThreeQuarters = Shape::kTokens / 4 * 3;
        if (tile.rows <= kThreeQuarters) return function(Consumer<Element, kThreeQuarters>(format, groups));
      }
      function(Consumer<Element, Shape::kTokens>(format, groups));
    };
    const auto scale_units = [&](const auto& consumer) { consumer.scale_units(piece, ring, sums); };
    if constexpr (Codec::kUnitIsGroup) {
      with_height(scale_units);
    } else {
      const bool is_long = has_long_groups(format);
      const bool is_plain =
          format.bytes == 2 && format.is_float16 == std::is_same_v<Element, Float16> && !format.has_zero_points;
      if constexpr (Shape::kTokens <= 32) {
        if (is_long) return with_height([&](const auto& consumer) { consumer.scale_sums(piece, ring, sums); });
      } else if (is_long && is_plain) {
        return with_height([&](const auto& consumer) { consumer.scale_runs(piece, ring, sums); });
      }
      if (is_plain && format.units_per_group == 1) return with_height(scale_units);
      Consumer<Element, Shape::kTokens>(format, groups).scale_weights(piece, ring, sums);
    }
  }

 private:
  // It multiplies the tile's first `kHeight` tokens.
  template <class Element, int kHeight>
  class Consumer {
    static constexpr int kSums = kHeight / 2;
    using Group = typename Codec::template Group<Element>;
    using Scaler = typename Codec::template Scaler<Element>;
    using PlainScaler = typename Codec::template PlainScaler<Element>;

   public:
    CUTLASS_DEVICE Consumer(const NibbleScales& format, int groups) : format_(format) {
      const int strip = threadIdx.x / 32, pair = strip * groups * kUnitChannels + NibbleScales::own_pair();
      values_ = ptx::opaque(Tokens::kBytes + strip * kUnits * kUnitBytes + 8 * lane());
      scales_ = ptx::opaque(kScaleOffset + pair * format.bytes);
      zero_points_ = ptx::opaque(kZeroOffset + pair);
    }

    // With few tokens and long groups, there are fewer sums to scale than weights.
    template <class Ring>
    CUTLASS_DEVICE void scale_sums(const Piece& piece, Ring& ring, float* sums) const {
      float fresh[kSums] = {};
      for_runs(piece, ring, [&](const uint8_t* stage, int step, int run) {
        const Group scaled = decoder<Group>(stage, long_slot(step, run));
        multiply_run</*kAdds=*/false>(
            stage, run, fresh, [&](int) { return [&](uint32_t word, int i) { return scaled.centred(word, i); }; });
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSums; ++i)
          sums[i] = fmaf(fresh[i], i / 2 % 2 ? scaled.scales.y : scaled.scales.x, sums[i]);
      });
    }

    // For plain scales, of groups that are whole runs.
    template <class Ring>
    CUTLASS_DEVICE void scale_runs(const Piece& piece, Ring& ring, float* sums) const {
      for_runs(piece, ring, [&](const uint8_t* stage, int step, int run) {
        const PlainScaler scaler(plain_scales(stage, long_slot(step, run)));
        multiply_run<true>(stage, run, sums, [&](int) { return scaler; });
      });
    }

    // For plain scales, of groups that are one unit.
    template <class Ring>
    CUTLASS_DEVICE void scale_units(const Piece& piece, Ring& ring, float* sums) const {
      bool is_uncommon;
      for_runs(piece, ring, [&](const uint8_t* stage, int, int run) {
        if constexpr (Codec::kUncommonBits != 0) {
          if (run == 0) is_uncommon = has_uncommon_scales(stage);
          if (is_uncommon) {
            return multiply_run<true>(stage, run, sums,
                                      [&](int unit) { return Scaler(format_, plain_scales(stage, unit), nullptr); });
          }
        }
        multiply_run<true>(stage, run, sums, [&](int unit) { return PlainScaler(plain_scales(stage, unit)); });
      });
    }

    template <class Ring>
    CUTLASS_DEVICE void scale_weights(const Piece& piece, Ring& ring, float* sums) const {
      uint32_t in_group = uint32_t(piece.begin * kUnits) % format_.units_per_group;  // Units before the next one
      Scaler scaler;
      int slot = 0;
      for_runs(piece, ring, [&](const uint8_t* stage, int, int run) {
        multiply_run<true>(stage, run, sums, [&](int unit) {
          if (unit == 0) slot = 0;
          if (unit == 0 || in_group == 0) scaler = decoder<Scaler>(stage, slot++);
          in_group = in_group + 1 == format_.units_per_group ? 0 : in_group + 1;
          return scaler;
        });
      });
    }

   private:
    template <class Ring, class Function>
    static CUTLASS_DEVICE void for_runs(const Piece& piece, Ring& ring, Function function) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int step = piece.begin; step < piece.end; ++step) {
        const uint8_t* stage = ring.wait();
        CUTLASS_PRAGMA_UNROLL
        for (int run = 0; run < kRuns; ++run) function(stage, step, run);
        ring.release();
      }
    }

    // Which of a stage's long groups a run is in.
    CUTLASS_DEVICE int long_slot(int step, int run) const {
      return run == 0 ? 0 : format_.group_of(step * kUnits + run * kRunUnits) - format_.group_of(step * kUnits);
    }

    CUTLASS_DEVICE const uint8_t* plain_scales(const uint8_t* stage, int slot) const {
      return stage + scales_ + slot * kUnitChannels * Codec::kPlainScaleBytes;
    }

    // Each warp looks at all its warpgroup's scales, since they must agree on a loop.
    CUTLASS_DEVICE bool has_uncommon_scales(const uint8_t* stage) const {
      constexpr int kWords = sm90::kPanel * kUnits * Codec::kPlainScaleBytes / 4 / 32;
      struct alignas(4 * kWords) Share {
        uint32_t words[kWords];
      };
      const Share own =
          reinterpret_cast<const Share*>(stage + kScaleOffset)[threadIdx.x / sm90::kWarpgroup * 32 + lane()];
      uint32_t bits = 0;
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t word : own.words) bits |= word;
      return __any_sync(kAllLanes, bits & Codec::kUncommonBits);
    }

    template <class Decoder>
    CUTLASS_DEVICE Decoder decoder(const uint8_t* stage, int slot) const {
      return {format_, stage + scales_ + slot * kUnitChannels * format_.bytes,
              stage + zero_points_ + slot * kUnitChannels};
    }

    // Each unit is multiplied while the next is dequantized, by what `weights_of(unit)` returns.
    template <bool kAdds, class WeightsOf>
    CUTLASS_DEVICE void multiply_run(const uint8_t* stage, int run, float* sums, WeightsOf weights_of) const {
      using MmaShape = cute::Shape<cute::Int<sm90::kPanel>, cute::Int<kHeight>, cute::Int<sm90::kSlice>>;
      using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, MmaShape>());
      using Operand = sm90::OperandDescriptor<true>;
      uint2 words[kRunUnits];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRunUnits; ++i) {
        words[i] = *reinterpret_cast<const uint2*>(stage + values_ + (run * kRunUnits + i) * kUnitBytes);
      }
      const uint64_t tokens = Operand::at(ptx::shared_address(stage), 0);
      sm90::UnitFragments fragments[kRunUnits];
      sm90::pin<kSums>(sums);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRunUnits; ++i) {
        const int unit = run * kRunUnits + i;
        sm90::to_fragments(weights_of(unit), words[i], fragments[i]);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint32_t* a = fragments[i][half];
          const int bytes = 2 * (unit * kUnitDepth + half * sm90::kSlice);
          sm90::wgmma<Mma, kHeight>(
              sums, kAdds || i + half > 0, a[0], a[1], a[2], a[3],
              Operand::moved(tokens, bytes / kLineBytes * Tokens::kPanelBytes + bytes % kLineBytes));
        }
        cute::warpgroup_commit_batch();
      }
      cute::warpgroup_wait<0>();
      sm90::pin<kSums>(sums);
    }

    const NibbleScales& format_;
    uint32_t values_, scales_, zero_points_;
  };
};

}  // namespace jax_cutlass::streamer
