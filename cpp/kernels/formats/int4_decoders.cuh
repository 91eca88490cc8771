// Holds INT4's decoders for W4A8. fp8_decoders.cuh states what a decoder does.
#pragma once

#include "kernels/formats/fp8_decoders.cuh"

namespace jax_cutlass {

// A channel's table has 16 bytes, of which each of its four lanes makes four. This has what the decoders share.
template <>
class Fp8Decoder<Int4> {
 public:
  using Mma = cutlass::float_e4m3_t;
  static constexpr Fp8Order kOrder = Fp8Order::kInt4;
  static constexpr int kLowest = -6, kHighest = 3, kUsualWindow = -6;
  static constexpr float kUnit = 1;

  Fp8Decoder() = default;
  CUTLASS_DEVICE explicit Fp8Decoder(Windows windows) : inverses_{two_to_the(-windows[0]), two_to_the(-windows[1])} {}

  static CUTLASS_DEVICE float4 scales(const StripScales& strip, int unit) {
    const float2 pair = group(strip, strip.slot(unit)).scales;
    return {pair.x, pair.y, pair.x, pair.y};
  }

  static CUTLASS_DEVICE bool has_weights(uint2, int) { return true; }

 protected:
  static CUTLASS_DEVICE Int4Group<BFloat16> group(const StripScales& strip, int slot) {
    const int pair = slot * kUnitChannels;
    return {strip.format, strip.scales + pair * strip.format.bytes, strip.zero_points + pair};
  }

  CUTLASS_DEVICE float relative(float2 scales, int channel) const {
    return (channel ? scales.y : scales.x) * inverses_[channel];
  }

  CUTLASS_DEVICE bool any_misfits(float2 scales) const {
    return misfits<Fp8Decoder>(scales.x, relative(scales, 0)) | misfits<Fp8Decoder>(scales.y, relative(scales, 1));
  }

  // Makes the table whose levels are `step` apart.
  CUTLASS_DEVICE void make_table(const StripScales& strip, int channel, float step, int zero_point) {
    const float first = 4 * strip.in_quad - zero_point;
    share(channel, four_to_fp8(step * first, step * (first + 1), step * (first + 2), step * (first + 3)));
  }

  CUTLASS_DEVICE void share(int channel, uint32_t own) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) tables_[channel][i] = from_quad(own, i);
  }

  // Returns a channel's eight codes.
  static CUTLASS_DEVICE uint32_t codes_of(uint2 words, int channel) {
    return channel ? choose_bits(0x0f0f0f0f, words.x >> 4, words.y) : choose_bits(0x0f0f0f0f, words.x, words.y << 4);
  }

  // Each code's top bit chooses between the two halves of the table.
  CUTLASS_DEVICE void look_up(uint2 words, Fp8Fragment& to) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint2 tops = i % 2 ? words : uint2{words.x << 4, words.y << 4};
      const uint32_t *table = tables_[i % 2], selectors = (codes_of(words, i % 2) & 0x77777777) >> i / 2 * 16;
      to[i] = choose_bits(permute(tops.x, tops.y, i < 2 ? 0xd9c8 : 0xfbea), permute(table[2], table[3], selectors),
                          permute(table[0], table[1], selectors));
    }
  }

  float inverses_[2];
  uint32_t tables_[2][4];
};

// With groups that may end inside a stage, each unit gets tables that have its scales in them. A stage has been given
// four groups, of which the last may be the next stage's. `kIsPlain` takes only groups of one or two units, with
// bfloat16 scales and no zero points.
template <bool kIsPlain>
class ShortGroupDecoder : public Fp8Decoder<Int4> {
 public:
  using Fp8Decoder::Fp8Decoder;

  CUTLASS_DEVICE bool begin(const StripScales& strip) const { return any_misfits(scales_in(strip, strip.in_quad)); }

  CUTLASS_DEVICE void decode(const StripScales& strip, int unit, uint2 words, Fp8Fragment& to) {
    const int slot = kIsPlain ? unit >> (strip.format.units_per_group - 1) : strip.slot(unit);
    CUTLASS_PRAGMA_UNROLL
    for (int channel = 0; channel < 2; ++channel) {
      const float step = relative(scales_in(strip, slot), channel);
      if constexpr (kIsPlain) {  // A scale has eight bits, so these sums are exact.
        const float first = step * (4 * strip.in_quad - 8);
        share(channel, four_to_fp8(first, first + step, fmaf(step, 2, first), fmaf(step, 3, first)));
      } else {
        make_table(strip, channel, step, group(strip, slot).zero_point(channel));
      }
    }
    look_up(words, to);
  }

 private:
  static CUTLASS_DEVICE float2 scales_in(const StripScales& strip, int slot) {
    if constexpr (!kIsPlain) return group(strip, slot).scales;
    return unpack<BFloat16>(*reinterpret_cast<const uint32_t*>(strip.scales + 2 * slot * kUnitChannels));
  }
};

// With groups of whole stages, the weights stay exact: the tables hold the bare levels, and the loop keeps the sums in
// `units`, which are the stage's scales over their windows.
template <bool kHasZeroPoints>
class LongGroupDecoder : public Fp8Decoder<Int4> {
 public:
  using Fp8Decoder::Fp8Decoder;

  CUTLASS_DEVICE bool begin(const StripScales& strip) {
    const Int4Group<BFloat16> own = group(strip, 0);
    CUTLASS_PRAGMA_UNROLL
    for (int channel = 0; channel < 2; ++channel) {
      const bool is_zero = (channel ? own.scales.y : own.scales.x) == 0;
      units[channel] = is_zero ? 1 : relative(own.scales, channel);
      if constexpr (kHasZeroPoints) {
        make_table(strip, channel, is_zero ? 0 : 1, own.zero_point(channel));
      } else {
        // These are the e4m3 bytes of 8 down to 1, and then 128 less those of 0 up to 7, without their top bits.
        constexpr uint32_t kLevels[] = {0x4a4c4e50, 0x38404448, 0x3c404800, 0x32343638};
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) tables_[channel][i] = is_zero ? 0 : kLevels[i];
      }
    }
    return any_misfits(own.scales);
  }

  CUTLASS_DEVICE void decode(const StripScales&, int, uint2 words, Fp8Fragment& to) const {
    if constexpr (kHasZeroPoints) {
      look_up(words, to);
    } else {
      // A selector's top bit makes its byte 0. So one of the two bytes is 0, and no byte borrows from the next.
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t *table = tables_[i % 2], codes = codes_of(words, i % 2), flipped = codes ^ 0x88888888;
        to[i] = permute(table[0], table[1], codes >> i / 2 * 16) - permute(table[2], table[3], flipped >> i / 2 * 16) +
                0x80808080;
      }
    }
  }

  float units[2];
};

}  // namespace jax_cutlass
