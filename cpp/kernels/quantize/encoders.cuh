// Finds the scales and the codes of one channel's unit. jax_cutlass/_formats must give the same bits, so no product
// here may fuse with a sum unless it is exact.
#pragma once

#include "kernels/arch/ptx.cuh"
#include "kernels/formats/fp8_quantize.cuh"
#include "kernels/quantize/two_channels.cuh"

namespace jax_cutlass::convert {

using Codes = uint32_t[8];

template <class Source>
struct Channel {
  const TwoChannels<Source>& both;
  Place at;
  int index, half;
  bool finds_scales, finds_global_scale;

  CUTLASS_DEVICE float operator[](int i) const { return both.at(half, i); }
};

// Adding this rounds a number to an integer, which is then the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr int kRounderBits = 0x4b400000;

CUTLASS_DEVICE int integer_in(float sum) { return __float_as_int(sum) - kRounderBits; }

// Does what `reciprocal` in jax_cutlass/_formats does.
CUTLASS_DEVICE float reciprocal(float scale) {
  const float size = ptx::min_or_nan(ptx::max_or_nan(fabsf(scale), 0x1p-126f), 0x1p125f);
  return __uint_as_float(__float_as_uint(inverse_of(size)) | (__float_as_uint(scale) & 0x80000000));
}

// Packs `code(i)` for each `i` of the unit, as the lower of the two channels that share the words.
template <class Code>
CUTLASS_DEVICE void pack_nibbles(Codes& words, Code code) {
  CUTLASS_PRAGMA_UNROLL
  for (int word = 0; word < 8; ++word) {
    const int first = word % 2 * 16 + word / 2 * 2;
    words[word] = code(first) + (code(first + 8) << 8) + (code(first + 1) << 16) + (code(first + 9) << 24);
  }
}

// Returns where a channel's scale is among those of its strip's group, of which a channel has `together`.
CUTLASS_DEVICE int64_t scale_index(const Weights& p, const auto& c, int together = 1) {
  return (p.first_scale(c.at, c.index) + c.index % 8 * 2) * together + c.index / 8 % 2;
}

// Returns the nearest E2M1 code. Ties go to the even one, and NaN to 0.
CUTLASS_DEVICE uint32_t to_e2m1(float real) {
  // The steps are 0.5 below 2, then 1 below 4, and then 2, so the code is the least of three lines.
  const float eighth = __saturatef(fabsf(real) * 0.125f);
  const auto line = [&](float slope, int start) { return __float_as_int(fmaf(eighth, slope, kRounder + start)); };
  const int code = min(min(min(line(16, 0), line(8, 2)), line(4, 4)), kRounderBits + 7) - kRounderBits;
  return real < 0 ? code + 8 : code;
}

// Takes a word from whole nibbles to the places that `shrunk_e2m1` reads.
CUTLASS_DEVICE uint32_t stored_e2m1(uint32_t word) {
  return (word & 0x80778077) | (word & 0x00880088) << 6 | (word & 0x17001700) << 2 | (word & 0x60006000) >> 6 |
         __byte_perm(word & 0x08000800, 0, 0x2103);
}

// An encoder gets the extent of the units that share a scale, writes any scale that it finds, and gives the codes.
template <class Codec>
struct Encoder;

// This is FP8 with a scale for each channel.
template <>
struct Encoder<Unpacked> {
  static CUTLASS_DEVICE void encode(const Weights& p, const auto& c, Extent extent, Codes& words) {
    const float scale = scale_for(extent.largest()), inverse = inverse_of(scale);
    if (c.at.unit == 0) static_cast<float*>(p.scales)[int64_t{c.at.matrix} * p.n + c.index] = scale;
    const auto two = [&](int i) { return to_fp8(c[i] * inverse, c[i + 1] * inverse); };
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kUnitDepth; i += 4) words[i / 4] = two(i) | two(i + 2) << 16;
  }
};

template <>
struct Encoder<Int4> {
  static CUTLASS_DEVICE void encode(const Weights& p, const auto& c, Extent extent, Codes& words) {
    const int64_t index = scale_index(p, c);
    const Levels levels = c.finds_scales ? find(p, c, index, extent) : load(p, index);
    const float lowest = __int_as_float(kRounderBits - levels.zero_point), highest = lowest + 15;
    pack_nibbles(words, [&](int i) {
      const float steps = __fmul_rn(c[i], levels.inverse);
      return integer_in(fminf(fmaxf(steps == steps ? steps + kRounder : kRounder, lowest), highest));
    });
    // The padding has codes of 0.
    const int rows = c.index < p.n ? p.k - c.at.unit * kUnitDepth : 0;
    Codes are_real = {};
    for (uint32_t& word : are_real) word = 0x01010101;
    if (rows < kUnitDepth) pack_nibbles(are_real, [&](int i) { return uint32_t(i < rows); });
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) words[i] += are_real[i] * levels.zero_point;
  }

 private:
  struct Levels {
    float inverse;
    int zero_point;
  };

  static CUTLASS_DEVICE float widened(const Weights& p, uint32_t bits) {
    return (p.format.is_float16 ? unpack<Float16>(bits) : unpack<BFloat16>(bits)).x;
  }

  static CUTLASS_DEVICE Levels load(const Weights& p, int64_t index) {
    const float scale = p.format.bytes == 4 ? static_cast<float*>(p.scales)[index]
                                            : widened(p, static_cast<uint16_t*>(p.scales)[index]);
    return {reciprocal(scale), p.zero_points ? p.zero_points[index] : 8};
  }

  static CUTLASS_DEVICE Levels find(const Weights& p, const auto& c, int64_t index, Extent extent) {
    const float above = __uint_as_float(extent.above), below = __uint_as_float(extent.below);
    const float step = fmaxf(fmaxf(above, below) * 0.125f, fminf(above, below) * (1.f / 7));
    float scale = p.zero_points ? fmaf(above, 0.5f, below * 0.5f) * (2.f / 15) : above > below ? -step : step;
    const bool is_finite = extent.is_finite();
    if (!is_finite) scale = __uint_as_float(0x7fc00000);

    const uint32_t bits = p.format.is_float16 ? pack<Float16>(scale, 0) : pack<BFloat16>(scale, 0);
    const float stored = p.format.bytes == 4 ? scale : widened(p, bits), inverse = reciprocal(stored == 0 ? 1 : stored);
    const int zero_point = !is_finite ? 0 : p.zero_points ? integer_in(fminf(below * inverse, 15) + kRounder) : 8;
    if (c.at.unit == p.format.group_of(c.at.unit) * p.format.units_per_group) {
      if (p.format.bytes == 4) static_cast<float*>(p.scales)[index] = scale;
      if (p.format.bytes == 2) static_cast<uint16_t*>(p.scales)[index] = bits;
      if (p.zero_points) p.zero_points[index] = zero_point;
    }
    return {inverse, zero_point};
  }
};

template <>
struct Encoder<Mxfp4> {
  static CUTLASS_DEVICE void encode(const Weights& p, const auto& c, Extent, Codes& words) {
    uint8_t& stored = static_cast<uint8_t*>(p.scales)[scale_index(p, c)];
    int e8m0;
    if (c.finds_scales) {
      const Extent own = c.both.extent(c.half);
      stored = e8m0 = own.is_finite() ? min(max(int((own.largest() + 0x3fffff) >> 23) - 2, 0), 252) : 255;
    } else {
      e8m0 = stored;
    }
    const float inverse = __uint_as_float(e8m0 < 254 ? (254 - e8m0) << 23 : e8m0 == 254 ? 0x400000 : 0);
    pack_nibbles(words, [&](int i) { return to_e2m1(c[i] * inverse); });
  }
};

template <>
struct Encoder<Nvfp4> {
  static CUTLASS_DEVICE void encode(const Weights& p, const auto& c, Extent extent, Codes& words) {
    float overall = fmaxf(__uint_as_float(extent.above) * (1.f / (6 * 448)), 0x1p-100f), inverses[2];
    if (!c.finds_global_scale) overall = p.global_scale(c.at, c.index);
    if (c.finds_global_scale && c.index == 0 && c.at.unit == 0) p.global_scales[c.at.matrix] = overall;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint8_t& stored = static_cast<uint8_t*>(p.scales)[scale_index(p, c, 2) + 2 * half];
      uint32_t e4m3;
      if (c.finds_scales) {
        const Extent own = c.both.extent(c.half, kNvfp4Group * half, kNvfp4Group * (half + 1));
        const float scale = fmaxf(__uint_as_float(own.largest()) * reciprocal(6 * overall), 0x1p-9f);
        e4m3 = own.is_finite() ? to_fp8(scale, 0) : 0x7f;
        stored = c.index < p.n && c.at.unit * kUnitDepth + kNvfp4Group * half < p.k ? e4m3 : 0;
      } else {
        e4m3 = stored;
      }
      inverses[half] = reciprocal(unpack<Float16>(widen_fp8<Float16>(e4m3, 0)).x * overall);
    }
    pack_nibbles(words, [&](int i) { return to_e2m1(c[i] * inverses[i / kNvfp4Group]); });
  }
};

}  // namespace jax_cutlass::convert
