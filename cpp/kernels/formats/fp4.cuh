// Turns E2M1 values, with MXFP4's or NVFP4's scales, into 16-bit MMA fragments. Nothing is rounded.
#pragma once

#include "kernels/formats/fp8.cuh"
#include "kernels/formats/nibbles.cuh"

namespace jax_cutlass {

template <class Element>
constexpr int kExponentBias = std::is_same_v<Element, BFloat16> ? 127 : 15;

template <class Element, int kExponent>
CUTLASS_DEVICE Pair<Element> power_of_two() {
  return as_pair<Element>(
      0x00010001 * (kExponent + kExponentBias<Element>) << (kExponentBias<Element> == 127 ? 7 : 10));
}

// Returns register `i` of a unit, divided by 2^(bias - 1): the codes' bits become an element's sign and the lowest bits
// of its exponent. They are stored so that a bfloat16 word takes nine operations: see docs/quantization.md.
template <class Element>
CUTLASS_DEVICE Pair<Element> shrunk_e2m1(uint32_t word, int i) {
  constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x01c001c0, kLowest = 0x00400040;
  const uint32_t turned = __byte_perm(word, 0, 0x0321);
  uint32_t bits = i % 4 == 0 ? word << 6 : i % 4 == 1 ? word << 2 : turned << 4;
  if (i % 4 == 3) asm("lop3.b32 %0, %1, %2, %3, 0xd8;" : "=r"(bits) : "r"(word), "r"(turned), "n"(kLowest));
  if constexpr (std::is_same_v<Element, BFloat16>) return as_pair<Element>(bits & (kSigns | kMagnitudes));
  // Float16's exponent ends three bits higher. One multiplication makes both shifts, and the two copies do not meet.
  const int shift = i % 4 == 0 ? 6 : i % 4 == 1 ? 2 : i % 4 == 2 ? 4 : 0;
  const uint32_t code = (i % 4 < 2 ? word : i % 4 == 2 ? turned : bits) & (kSigns | kMagnitudes) >> shift;
  return as_pair<Element>(code * (9 << shift) & (kSigns | kMagnitudes << 3));
}

template <class Element>
CUTLASS_DEVICE Pair<Element> e2m1(uint32_t word, int i) {
  return __hmul2(shrunk_e2m1<Element>(word, i), power_of_two<Element, kExponentBias<Element> - 1>());
}

// Moves a lane's two E8M0 bytes to the place of two bfloat16 exponents.
CUTLASS_DEVICE uint32_t e8m0_exponents(const void* own_scales) {
  return __byte_perm(*static_cast<const uint16_t*>(own_scales), 0, 0x4140) << 7;
}

// Returns those two scales as numbers. Byte 0 is a subnormal one, and 255 is NaN, which infinity times 0 gives.
CUTLASS_DEVICE Pair<BFloat16> e8m0(const void* own_scales) {
  const auto powers = as_pair<BFloat16>(__vmaxu2(e8m0_exponents(own_scales), 0x00400040));
  return __hfma2(powers, as_pair<BFloat16>(0), powers);
}

template <class Element>
struct Mxfp4Group {
  CUTLASS_DEVICE Mxfp4Group(const NibbleScales&, const void* own_scales, const void*)
      : scales(unpack<BFloat16>(as_word(e8m0(own_scales)))) {}

  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const { return e2m1<Element>(word, i); }

  float2 scales;
};

class Mxfp4Scaler {
 public:
  Mxfp4Scaler() = default;
  CUTLASS_DEVICE Mxfp4Scaler(const NibbleScales&, const void* own_scales, const void*) : scales_(e8m0(own_scales)) {}

  CUTLASS_DEVICE Pair<BFloat16> operator()(uint32_t word, int i) const {
    return __hmul2(e2m1<BFloat16>(word, i), twice(scales_, i % 2));
  }

 private:
  Pair<BFloat16> scales_;
};

// A scale of up to 1 has room for the 2^126 that the values lack, which saves a multiplication.
class PlainMxfp4Scaler {
 public:
  PlainMxfp4Scaler() = default;
  CUTLASS_DEVICE explicit PlainMxfp4Scaler(const void* own_scales)
      : scales_(as_pair<BFloat16>(e8m0_exponents(own_scales) + 0x00010001 * (126 << 7))) {}

  CUTLASS_DEVICE Pair<BFloat16> operator()(uint32_t word, int i) const {
    return __hmul2(shrunk_e2m1<BFloat16>(word, i), twice(scales_, i % 2));
  }

 private:
  Pair<BFloat16> scales_;
};

// An E4M3 scale has room for all but 2^7 of what the values lack. The channel's scale makes that up.
template <class Element>
class Nvfp4Scaler {
 public:
  Nvfp4Scaler() = default;
  CUTLASS_DEVICE Nvfp4Scaler(const NibbleScales&, const void* own_scales, const void*) : Nvfp4Scaler(own_scales) {}

  CUTLASS_DEVICE explicit Nvfp4Scaler(const void* own_scales) {
    const uint32_t bytes = *static_cast<const uint32_t*>(own_scales);
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto widened = as_pair<Element>(widen_fp8<Element>(bytes, half));
      of_words_[half] = __hmul2(widened, power_of_two<Element, kExponentBias<Element> - 1 - 7>());
    }
  }

  CUTLASS_DEVICE Pair<Element> operator()(uint32_t word, int i) const {
    return __hmul2(shrunk_e2m1<Element>(word, i), twice(of_words_[i / 4], i % 2));
  }

  // A unit's halves differ in scale, so even as a group it gives scaled weights.
  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const { return (*this)(word, i); }
  float2 scales = {1, 1};

 private:
  Pair<Element> of_words_[2];
};

struct Mxfp4 {
  static constexpr bool kUnitIsGroup = true, kNeedsBFloat16 = true;
  static constexpr int kMostScaleBytes = 1, kPlainScaleBytes = 1;
  static constexpr uint32_t kUncommonBits = 0x80808080;
  template <class Element>
  using Group = Mxfp4Group<Element>;
  template <class Element>
  using Scaler = Mxfp4Scaler;
  template <class Element>
  using PlainScaler = PlainMxfp4Scaler;
};

struct Nvfp4 {
  static constexpr bool kUnitIsGroup = true, kNeedsBFloat16 = true;
  static constexpr int kMostScaleBytes = 2, kPlainScaleBytes = 2;
  static constexpr uint32_t kUncommonBits = 0;
  template <class Element>
  using Group = Nvfp4Scaler<Element>;
  template <class Element>
  using Scaler = Nvfp4Scaler<Element>;
  template <class Element>
  using PlainScaler = Nvfp4Scaler<Element>;
};

}  // namespace jax_cutlass
