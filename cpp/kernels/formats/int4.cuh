// Finds INT4 scales, and turns INT4 values into 16-bit MMA fragments.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/formats/format.h"

namespace jax_cutlass {

// How to read an INT4 weight's scales and zero points without a branch.
struct Int4Scales {
  int bytes;              // Of one scale
  uint32_t selectors[2];  // They move a lane's two scales to the top of a word each.
  bool is_float16, has_zero_points;
  uint32_t units_per_group, reciprocal;

  Int4Scales() = default;
  explicit Int4Scales(const Factor& w)
      : bytes(size_of(w.scales.dtype)),
        selectors{bytes == 4 ? 0x3210u : 0x1044u, bytes == 4 ? 0x3210u : 0x3244u},
        is_float16(w.scales.dtype == DType::kFloat16),
        has_zero_points(w.zero_points),
        units_per_group(w.group_size / kUnitDepth),
        reciprocal(ceil_div(1u << 31, units_per_group)) {}

  // The estimate is exact or one too large.
  CUTLASS_DEVICE int group_of(uint32_t unit) const {
    const uint32_t estimate = __umulhi(2 * unit, reciprocal);
    return estimate - (estimate * units_per_group > unit);
  }

  // Where this lane's two channels are among a unit's 16.
  static CUTLASS_DEVICE int own_pair() { return threadIdx.x % 32 / 4 * 2; }
};

// A lane's two channels of an INT4 unit, 8 apart: their scales, and what removes their zero points.
template <class Element>
class Int4Group {
 public:
  Int4Group() = default;

  // Both point to this lane's pair, and must be readable even if there are no zero points.
  CUTLASS_DEVICE Int4Group(const Int4Scales& format, const void* own_scales, const void* zero_points) {
    const char* pair = static_cast<const char*>(own_scales);
    const uint32_t low = *reinterpret_cast<const uint32_t*>(pair);
    const uint32_t high = *reinterpret_cast<const uint32_t*>(pair + (format.bytes & 4));
    const float2 wide = {__uint_as_float(__byte_perm(low, 0, format.selectors[0])),
                         __uint_as_float(__byte_perm(high, 0, format.selectors[1]))};
    scales = format.is_float16 ? unpack<Float16>(low) : wide;
    const uint32_t stored = *static_cast<const uint16_t*>(zero_points);
    const uint32_t bytes = format.has_zero_points ? stored : 0x0808;
    offsets_[0] = __byte_perm(bytes, kBase, 0x5050);
    offsets_[1] = __byte_perm(bytes, kBase, 0x5151);
  }

  // Register `i` of the A fragment in `word`, less its zero point. That is exact, and is not yet scaled.
  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const { return centred(word, i, offsets_[i % 2]); }

  static CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i, uint32_t offset) {
    uint32_t biased;  // `word & mask | base`, which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(word >> 4 * i), "n"(kBase));
    return __hsub2(as_pair<Element>(biased), as_pair<Element>(offset));
  }

  // Twice the power of two whose last bit is worth 1.
  static constexpr uint32_t kBase = std::is_same_v<Element, BFloat16> ? 0x43004300 : 0x64006400;
  static constexpr uint32_t kSymmetric = kBase | 0x00080008;  // The offset without zero points

  float2 scales;

 private:
  uint32_t offsets_[2];
};

// A group's weights, scaled and rounded once.
template <class Element>
class Int4Scaler {
 public:
  Int4Scaler() = default;

  // A scale may have more bits than an element. In two parts it keeps them, until the weight is rounded.
  CUTLASS_DEVICE explicit Int4Scaler(const Int4Group<Element>& group) : group_(group) {
    CUTLASS_PRAGMA_UNROLL
    for (int channel = 0; channel < 2; ++channel) {
      const float scale = channel ? group.scales.y : group.scales.x;
      high_[channel] = pack<Element>(scale, scale);
      const float rest = scale - unpack<Element>(high_[channel]).x;
      low_[channel] = pack<Element>(rest, rest);
    }
  }

  CUTLASS_DEVICE Pair<Element> operator()(uint32_t word, int i) const {
    const auto centred = group_.centred(word, i);
    return __hfma2(centred, as_pair<Element>(high_[i % 2]), __hmul2(centred, as_pair<Element>(low_[i % 2])));
  }

 private:
  Int4Group<Element> group_;
  uint32_t high_[2], low_[2];
};

// The same in fewer instructions, for a group whose scales are elements and which has no zero points.
template <class Element>
class PlainInt4Scaler {
 public:
  CUTLASS_DEVICE explicit PlainInt4Scaler(const void* own_scales)
      : scales_(as_pair<Element>(*static_cast<const uint32_t*>(own_scales))) {}

  CUTLASS_DEVICE Pair<Element> operator()(uint32_t word, int i) const {
    const auto scale = i % 2 ? scales_.y : scales_.x;
    return __hmul2(Int4Group<Element>::centred(word, i, Int4Group<Element>::kSymmetric), Pair<Element>{scale, scale});
  }

 private:
  Pair<Element> scales_;
};

// What the loaders of 4-bit weights know of this format.
struct Int4 {
  static constexpr Format kFormat = Format::kInt4;
  using Scales = Int4Scales;
  template <class Element>
  using Group = Int4Group<Element>;
  template <class Element>
  using Scaler = Int4Scaler<Element>;
  template <class Element>
  using PlainScaler = PlainInt4Scaler<Element>;
};

}  // namespace jax_cutlass
