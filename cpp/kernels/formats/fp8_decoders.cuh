// Turns a unit of 4-bit weights into the FP8 fragment of one wgmma, for W4A8.
//
// The bytes have their group's scale in them. FP8's range is narrow, so they are the weights over 2^window, where each
// channel has a window that w4a8_windows.cuh moves. Registers 0 and 2 belong to a lane's first channel, and 1 and 3 to
// its second. Their bytes follow k in the order that is cheapest to decode, and `RoundRows` writes x in the same one.
#pragma once

#include "kernels/formats/channel_scales.cuh"
#include "kernels/formats/fp8_quantize.cuh"
#include "kernels/formats/rounded.cuh"

namespace jax_cutlass {

using Fp8Fragment = uint32_t[4];

// This has the windows of a lane's two channels, and whether they have lost a sum, in one register.
struct Windows {
  static constexpr uint32_t kLost = 1 << 16;
  uint32_t bits;

  static CUTLASS_DEVICE Windows of(int first, int second) { return {uint32_t((first & 255) | (second & 255) << 8)}; }
  CUTLASS_DEVICE int operator[](int channel) const { return int8_t(bits >> 8 * channel); }
};

// This is where a stage has a lane's scales and zero points for the first group of one strip.
struct StripScales {
  const NibbleScales& format;
  const uint8_t *scales, *zero_points;
  int first_unit;  // The stage starts with this unit of k.
  int in_quad;     // This is the lane's place among the four that share its channels.

  // Returns which of the stage's groups a unit is in.
  CUTLASS_DEVICE int slot(int unit) const { return format.group_of(first_unit + unit) - format.group_of(first_unit); }
};

CUTLASS_DEVICE uint32_t from_quad(uint32_t value, int lane) { return __shfl_sync(kAllLanes, value, lane, 4); }
CUTLASS_DEVICE float two_to_the(int exponent) { return __uint_as_float((exponent + 127) << 23); }

// Unlike `__byte_perm`, this heeds the top bit of a selector, which fills the byte with the chosen one's sign.
CUTLASS_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// These are one instruction each, which the compiler would not always see.
CUTLASS_DEVICE uint32_t choose_bits(uint32_t mask, uint32_t if_set, uint32_t if_clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(if_set) : "r"(if_clear), "r"(mask));
  return if_set;
}

CUTLASS_DEVICE uint32_t flip_bits(uint32_t word, uint32_t bits, uint32_t mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0x78;" : "+r"(word) : "r"(bits), "r"(mask));
  return word;
}

CUTLASS_DEVICE uint32_t four_to_fp8(__half2 low, __half2 high) {
  const auto two = [](__half2 pair) -> uint32_t { return __nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3); };
  return two(low) | two(high) << 16;
}

// Tells whether a `scale`, which is `relative` times its window, would take a weight out of e4m3's normal range.
template <class Decoder>
CUTLASS_DEVICE bool misfits(float scale, float relative) {
  constexpr float kLeast = 1.f / (1 << -Decoder::kLowest), kBound = 2 << Decoder::kHighest;
  return !(fabsf(relative) < kBound) | (fabsf(relative) < kLeast & scale != 0);
}

// A decoder serves one strip. `begin` takes a stage, and tells whether this lane has found a scale there that misfits
// its window. `decode` then takes the stage's units in order, each some time after `fetch`.
struct DecoderDefaults {
  static constexpr bool kHasWindows = true;
  static constexpr bool kReadsAhead = false;  // If so, it has the registers to read its weights a unit earlier.
  static constexpr int kScaleBytes = 0;       // If this is 0, the format says.
  static constexpr float kUnit = 1;           // Beside the window, this multiplies the sums.

  CUTLASS_DEVICE void fetch(const StripScales&, int) {}
};

// Both FP4 formats look up three bits of a code, and add its sign. `table(i)` has the eight bytes for register `i`.
struct Fp4Decoder : DecoderDefaults {
  template <class Table>
  static CUTLASS_DEVICE void look_up(uint2 words, Table table, Fp8Fragment& to) {
    // The low and the high bytes of the four half-words have each bit of a code in the same place.
    const uint32_t low = permute(words.x, words.y, 0x6420), high = permute(words.x, words.y, 0x7531);
    const uint32_t fourth = choose_bits(0x80808080, low, high) >> 2;
    const uint32_t magnitudes[2] = {
        choose_bits(0x0f0f0f0f, low, high << 2) & 0x77777777,
        choose_bits(0x40404040, high << 6, choose_bits(0x0f0f0f0f, low >> 4, fourth)) & 0x77777777};
    const uint32_t signs[4] = {permute(high << 6, low << 4, 0x4150), permute(high << 2, high, 0x5140),
                               permute(high << 6, low << 4, 0x6372), permute(high << 2, high, 0x7362)};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint2 bytes = table(i);
      to[i] = flip_bits(permute(bytes.x, bytes.y, magnitudes[i % 2] >> i / 2 * 16), signs[i], 0x80808080);
    }
  }

  // Tells whether register `i` has any weight but 0. If not, its scale does not matter.
  static CUTLASS_DEVICE bool has_weights(uint2 words, int i) {
    return (i < 2 ? words.x : words.y) & (i % 2 ? 0x41f041f0 : 0x1c071c07);
  }
};

// These are the decoders with windows. `scales` gives those of a unit's four registers.
template <class Codec>
class Fp8Decoder;

// E5M2 holds every MXFP4 weight exactly, and adding to a byte's exponent scales it.
template <>
class Fp8Decoder<Mxfp4> : public Fp4Decoder {
 public:
  using Mma = cutlass::float_e5m2_t;
  static constexpr int kLowest = -13, kHighest = 13;  // A scale's exponent, less its window, must lie between these.
  static constexpr int kUsualWindow = -8, kScaleBytes = Mxfp4::kPlainScaleBytes;
  static constexpr bool kReadsAhead = true;

  Fp8Decoder() = default;
  CUTLASS_DEVICE explicit Fp8Decoder(Windows windows)
      : lowest_(127 + kLowest + windows[0] + (127 + kLowest + windows[1]) * 0x10000),
        bases_{kTwoToSix - (127 + windows[0]) * kDoubling, kTwoToSix - (127 + windows[1]) * kDoubling} {}

  CUTLASS_DEVICE bool begin(const StripScales& strip) {
    const uint32_t pair = *reinterpret_cast<const uint16_t*>(strip.scales + strip.in_quad * kUnitChannels);
    const uint32_t above = permute(pair, 0, 0x4140) - lowest_;
    return (above | (above + 0x00010001 * (31 - kHighest + kLowest))) & 0xffe0ffe0;
  }

  CUTLASS_DEVICE void fetch(const StripScales& strip, int unit) {
    for (int channel : {0, 1}) exponents_[channel] = strip.scales[unit * kUnitChannels + channel];
  }

  CUTLASS_DEVICE void decode(int, uint2 words, Fp8Fragment& to) const {
    const auto table = [&](int i) {
      const uint32_t upper = exponents_[i % 2] * kDoubling + bases_[i % 2];
      return uint2{upper * 256 - (kTwoToSix * 256 - kZeroToOneAndAHalf), upper};
    };
    look_up(words, table, to);
  }

  static CUTLASS_DEVICE float4 scales(const StripScales& strip, int unit) {
    const float2 pair = unpack<BFloat16>(as_word(e8m0(strip.scales + unit * kUnitChannels)));
    return {pair.x, pair.y, pair.x, pair.y};
  }

 private:
  static constexpr uint32_t kZeroToOneAndAHalf = 0x3e3c3800, kTwoToSix = 0x46444240, kDoubling = 0x04040404;

  uint32_t lowest_, bases_[2], exponents_[2];
};

// Each of a unit's four registers has a scale of its own, so each of the four lanes that share it makes one table.
template <>
class Fp8Decoder<Nvfp4> : public Fp4Decoder {
 public:
  using Mma = cutlass::float_e4m3_t;
  static constexpr int kLowest = -4, kHighest = 5, kUsualWindow = 3, kScaleBytes = Nvfp4::kPlainScaleBytes;
  static constexpr float kUnit = kNvfp4Unit / kNvfp4Shortfall;

  Fp8Decoder() = default;
  CUTLASS_DEVICE explicit Fp8Decoder(Windows windows) : inverse_(two_to_the(-windows[threadIdx.x % 2])) {}

  CUTLASS_DEVICE bool begin(const StripScales& strip) {
    bool misfit = false;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kStageUnits / 2; ++i) {
      const uint8_t* own = strip.scales + 4 * i * kUnitChannels + strip.in_quad;
      const float2 scales = unpack<Float16>(widen_fp8<Float16>(own[0] | own[2 * kUnitChannels] << 8, 0));
      const float2 relative = {scales.x * inverse_, scales.y * inverse_};
      misfit |= misfits<Fp8Decoder>(scales.x, relative.x) | misfits<Fp8Decoder>(scales.y, relative.y);
      // No window need hold the scale of a block of zeros, but those must not meet infinity.
      const auto finite = [](float value) { return fabsf(value) < (2 << kHighest) ? value : 0; };
      relative_[i] = as_pair<Float16>(pack<Float16>(finite(relative.x), finite(relative.y)));
    }
    return misfit;
  }

  // A third of a scale is never near a tie in e4m3, so float16 gives the same bytes as float32 would.
  CUTLASS_DEVICE void decode(int unit, uint2 words, Fp8Fragment& to) const {
    const auto of = [&](float low, float high) {
      return __hmul2(__floats2half2_rn(low / kNvfp4Unit, high / kNvfp4Unit), twice(relative_[unit / 2], unit % 2));
    };
    const uint32_t lower = four_to_fp8(of(0, 0.5f), of(1, 1.5f)), upper = four_to_fp8(of(2, 3), of(4, 6));
    look_up(words, [&](int i) { return uint2{from_quad(lower, i), from_quad(upper, i)}; }, to);
  }

  static CUTLASS_DEVICE float4 scales(const StripScales& strip, int unit) {
    const uint32_t bytes = *reinterpret_cast<const uint32_t*>(strip.scales + 2 * unit * kUnitChannels);
    const float2 first = unpack<Float16>(widen_fp8<Float16>(bytes, 0)),
                 second = unpack<Float16>(widen_fp8<Float16>(bytes, 1));
    return {first.x, first.y, second.x, second.y};
  }

 private:
  float inverse_;
  __half2 relative_[kStageUnits / 2];
};

}  // namespace jax_cutlass
