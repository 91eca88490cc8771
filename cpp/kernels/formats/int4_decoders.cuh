// Holds INT4's decoders for W4A8. fp8_decoders.cuh states what a decoder does.
#pragma once

#include "kernels/formats/fp8_decoders.cuh"

namespace jax_cutlass {

// The plain decoders take fewer instructions, but only scales that are elements, with no zero points.
template <class Element>
CUTLASS_DEVICE bool has_plain_scales(const NibbleScales& format) {
  return format.bytes == 2 && format.is_float16 == std::is_same_v<Element, Float16> && !format.has_zero_points;
}

// These are the scales and zero points of a lane's two channels, in one of a stage's groups.
struct StageGroup {
  float2 scales;
  int zero_points[2] = {8, 8};

  template <class Element = void, bool kIsPlain = false>
  static CUTLASS_DEVICE StageGroup at(const StripScales& strip, int slot) {
    const int pair = slot * kUnitChannels;
    if constexpr (kIsPlain) {
      return {unpack<Element>(*reinterpret_cast<const uint32_t*>(strip.scales + 2 * pair))};
    } else {
      const Int4Group<Float16> own(strip.format, strip.scales + pair * strip.format.bytes, strip.zero_points + pair);
      return {own.scales, {own.zero_point(0), own.zero_point(1)}};
    }
  }
};

// This says how INT4's windows move.
template <>
class Fp8Decoder<Int4> : public DecoderDefaults {
 public:
  using Mma = cutlass::float_e4m3_t;
  static constexpr int kLowest = -6, kHighest = 3, kUsualWindow = -6;

  static CUTLASS_DEVICE float4 scales(const StripScales& strip, int unit) {
    const float2 pair = StageGroup::at(strip, strip.slot(unit)).scales;
    return {pair.x, pair.y, pair.x, pair.y};
  }

  static CUTLASS_DEVICE bool has_weights(uint2, int) { return true; }
};

// With groups that may end inside a stage, the weights are scaled in float16, and then rounded. Each of the four lanes
// that share a channel prepares the scales of one unit. The plain decoder takes only groups of one or two units.
template <class Element, bool kIsPlain>
class ShortGroupDecoder : public Fp8Decoder<Int4> {
 public:
  static constexpr int kScaleBytes = kIsPlain ? 2 : 0;
  static constexpr bool kReadsAhead = kIsPlain;

  ShortGroupDecoder() = default;
  CUTLASS_DEVICE explicit ShortGroupDecoder(Windows windows)
      : inverses_{two_to_the(-windows[0]), two_to_the(-windows[1])} {}

  CUTLASS_DEVICE bool begin(const StripScales& strip) {
    const int slot = kIsPlain ? strip.in_quad >> (strip.format.units_per_group - 1) : strip.slot(strip.in_quad);
    const auto own = StageGroup::at<Element, kIsPlain>(strip, slot);
    const float2 relative = {own.scales.x * inverses_.x, own.scales.y * inverses_.y};
    scales_ = pack<Float16>(relative.x, relative.y);
    offsets_ = (base(0) % 0x10000 | base(1) << 16) + own.zero_points[0] + (own.zero_points[1] << 20);
    return misfits<Fp8Decoder>(own.scales.x, relative.x) | misfits<Fp8Decoder>(own.scales.y, relative.y);
  }

  CUTLASS_DEVICE void decode(int unit, uint2 words, Fp8Fragment& to) const {
    const __half2 scales = as_pair<Float16>(from_quad(scales_, unit)),
                  offsets = as_pair<Float16>(kIsPlain ? offsets_ : from_quad(offsets_, unit));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int channel = i % 2;
      const auto two_weights = [&](uint32_t bytes) {
        const uint32_t biased =
            choose_bits(0x000f000f << 4 * channel, __byte_perm(i < 2 ? words.x : words.y, 0, bytes), base(channel));
        const __half2 level = __hsub2(as_pair<Float16>(biased), twice(offsets, channel));
        return __hmul2(level, twice(scales, channel));
      };
      to[i] = four_to_fp8(two_weights(0x4140), two_weights(0x4342));
    }
  }

 private:
  // Returns 1024 or 64 twice, in which the lowest bit of that channel's codes is worth 1.
  static constexpr uint32_t base(int channel) { return channel ? 0x54005400 : 0x64006400; }

  float2 inverses_;
  uint32_t scales_, offsets_;  // These have a float16 for each channel.
};

// With groups of whole stages, the weights stay exact. The bytes are the bare levels, negated, which e4m3 reads as
// multiples of 2^-9, and `units` multiply each stage's sums.
template <class Element, bool kIsPlain>
class LongGroupDecoder : public DecoderDefaults {
 public:
  static constexpr bool kHasWindows = false, kReadsAhead = true;
  static constexpr int kScaleBytes = kIsPlain ? 2 : 0;
  using Mma = cutlass::float_e4m3_t;

  CUTLASS_DEVICE bool begin(const StripScales& strip) {
    const auto [scales, zero_points] = StageGroup::at<Element, kIsPlain>(strip, 0);
    for (int channel : {0, 1}) zero_points_[channel] = zero_points[channel] * 0x01010101;
    const float factor = -two_to_the(9 - Fp8Decoder<Int4>::kUsualWindow);
    units = {scales.x * factor, scales.y * factor};
    largest_ = fmaxf(largest_, fmaxf(fabsf(scales.x), fabsf(scales.y)));
    return false;
  }

  CUTLASS_DEVICE void decode(int, uint2 words, Fp8Fragment& to) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = i < 2 ? words.x : words.y, codes = word >> i % 2 * 4 & 0x0f0f0f0f,
                     zero = zero_points_[i % 2];
      // The top bit of each of these bytes tells that the code is at least its zero point.
      const uint32_t reaches = kIsPlain ? word << (4 - i % 2 * 4) : codes - zero + 0x80808080;
      to[i] = flip_bits(__vabsdiffu4(codes, zero), reaches, 0x80808080);
    }
  }

  // Tells whether a scale so far could take a total past float32's range, though the result may lie within it.
  CUTLASS_DEVICE bool may_overflow() const { return largest_ > 0x1p72f; }

  float2 units;

 private:
  float largest_ = 0;
  uint32_t zero_points_[2];
};

}  // namespace jax_cutlass
