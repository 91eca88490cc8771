// Finds INT4 scales, and turns INT4 values into 16-bit MMA fragments.
#pragma once

#include "kernels/formats/nibbles.cuh"

namespace jax_cutlass {

// Holds the scales of a lane's two channels of an INT4 unit, 8 apart, and the offsets that remove their zero points.
template <class Element>
class Int4Group {
 public:
  Int4Group() = default;

  // Both pointers are to this lane's pair, and must be readable even if there are no zero points.
  CUTLASS_DEVICE Int4Group(const NibbleScales& format, const void* own_scales, const void* zero_points) {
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

  // Returns register `i` less its zero point, which is exact and not yet scaled.
  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const { return centred(word, i, offsets_[i % 2]); }

  static CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i, uint32_t offset) {
    uint32_t biased;  // This is `word & mask | base`, which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(word >> i % 4 * 4), "n"(kBase));
    return __hsub2(as_pair<Element>(biased), as_pair<Element>(offset));
  }

  CUTLASS_DEVICE int zero_point(int channel) const { return offsets_[channel] & 15; }

  // Both halves of this word are the power of two whose last bit is worth 1.
  static constexpr uint32_t kBase = std::is_same_v<Element, BFloat16> ? 0x43004300 : 0x64006400;
  static constexpr uint32_t kSymmetric = kBase | 0x00080008;  // This is the offset when there are no zero points.

  float2 scales;

 private:
  uint32_t offsets_[2];
};

// Gives a group's weights, scaled and rounded once.
template <class Element>
class Int4Scaler {
 public:
  Int4Scaler() = default;

  // A scale may have more bits than an element. In two parts it keeps them, until the weight is rounded.
  CUTLASS_DEVICE Int4Scaler(const NibbleScales& format, const void* own_scales, const void* zero_points)
      : group_(format, own_scales, zero_points) {
    CUTLASS_PRAGMA_UNROLL
    for (int channel = 0; channel < 2; ++channel) {
      const float scale = channel ? group_.scales.y : group_.scales.x;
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

// Gives the same in fewer instructions, for a group whose scales are elements and which has no zero points.
template <class Element>
class PlainInt4Scaler {
 public:
  PlainInt4Scaler() = default;
  CUTLASS_DEVICE explicit PlainInt4Scaler(const void* own_scales)
      : scales_(as_pair<Element>(*static_cast<const uint32_t*>(own_scales))) {}

  CUTLASS_DEVICE Pair<Element> operator()(uint32_t word, int i) const {
    return __hmul2(Int4Group<Element>::centred(word, i, Int4Group<Element>::kSymmetric), twice(scales_, i % 2));
  }

 private:
  Pair<Element> scales_;
};

struct Int4 {
  static constexpr bool kUnitIsGroup = false, kNeedsBFloat16 = false;
  static constexpr int kMostScaleBytes = 4, kPlainScaleBytes = 2;
  static constexpr uint32_t kUncommonBits = 0;
  template <class Element>
  using Group = Int4Group<Element>;
  template <class Element>
  using Scaler = Int4Scaler<Element>;
  template <class Element>
  using PlainScaler = PlainInt4Scaler<Element>;
};

}  // namespace jax_cutlass
