// These codecs give `mma.sync` the weights that W4A8 multiplies, in 16 bits: each is rounded to e4m3's four significant
// bits, with no limit on its exponent. `rounded_weights` in jax_cutlass/_formats/w4a8.py must give the same numbers.
#pragma once

#include "kernels/formats/fp4.cuh"
#include "kernels/formats/int4.cuh"
#include "kernels/formats/recipes.h"

namespace jax_cutlass {

constexpr int kStageUnits = 4;  // A stage of W4A8 has a line of x.

// Tells whether INT4's groups are whole stages. If so, its weights are not rounded.
CUTLASS_HOST_DEVICE bool has_long_groups(const NibbleScales& format) {
  return format.units_per_group % kStageUnits == 0;
}

// Rounds to so many significant bits. Ties go to even, and NaN is lost.
template <int kBits>
CUTLASS_DEVICE float rounded_to(float value) {
  constexpr uint32_t kLast = 1 << (24 - kBits);
  const uint32_t bits = __float_as_uint(value);
  return __uint_as_float((bits + kLast / 2 - 1 + bits / kLast % 2) & -kLast);
}

// Returns `pair` times `factor`, rounded as by a product in float16 and its conversion to e4m3.
template <class Element>
CUTLASS_DEVICE Pair<Element> rounded_product(Pair<Element> pair, float factor) {
  const auto rounded = [&](float value) { return rounded_to<4>(rounded_to<11>(value * factor)); };
  const float2 values = unpack<Element>(as_word(pair));
  return as_pair<Element>(pack<Element>(rounded(values.x), rounded(values.y)));
}

// A scale's significand goes into the weights, and its power of two multiplies their sums.
template <class Element>
class RoundedInt4Group {
 public:
  CUTLASS_DEVICE RoundedInt4Group(const NibbleScales& format, const void* own_scales, const void* zero_points)
      : group_(format, own_scales, zero_points) {
    const auto split = [&](float scale, float& significand) {
      const bool splits = isfinite(scale) && !has_long_groups(format);
      const uint32_t power = min(max(__float_as_uint(scale) & 0x7f800000, 1u << 23), 253u << 23);
      significand = splits ? rounded_to<11>(scale * __uint_as_float((254u << 23) - power)) : 1;
      return splits ? __uint_as_float(power) : scale;
    };
    scales = {split(group_.scales.x, significands_[0]), split(group_.scales.y, significands_[1])};
  }

  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const {
    return rounded_product<Element>(group_.centred(word, i), significands_[i % 2]);
  }

  float2 scales;

 private:
  Int4Group<Element> group_;
  float significands_[2];
};

// NVFP4's weights are rounded in units of 1.5, so that the codes 1.5, 3 and 6 stay exact. They carry most of a weight.
constexpr float kNvfp4Unit = 1.5f;

template <class Element>
struct RoundedNvfp4Group : Nvfp4Scaler<Element> {
  CUTLASS_DEVICE RoundedNvfp4Group(const NibbleScales&, const void* own_scales, const void*)
      : Nvfp4Scaler<Element>(own_scales) {
    this->scales = {kNvfp4Unit, kNvfp4Unit};
  }

  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const {
    const Pair<Element> exact = (*this)(word, i), rounded = rounded_product<Element>(exact, 1 / kNvfp4Unit);
    return __hfma2(exact, as_pair<Element>(0), rounded);  // This keeps a NaN.
  }
};

// Only their groups differ, since no kernel that scales weights first takes these codecs.
template <>
struct Rounded<Int4> : Int4 {
  template <class Element>
  using Group = RoundedInt4Group<Element>;
};

template <>
struct Rounded<Nvfp4> : Nvfp4 {
  template <class Element>
  using Group = RoundedNvfp4Group<Element>;
};

// MXFP4's weights have two significant bits.
template <>
struct Rounded<Mxfp4> : Mxfp4 {};

}  // namespace jax_cutlass
