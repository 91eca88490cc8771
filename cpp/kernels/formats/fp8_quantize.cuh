// Quantizes blocks of numbers to e4m3. `quantize_blocks` in jax_cutlass/_formats/fp8.py must give the same bits.
#pragma once

#include "kernels/formats/fp8.cuh"

namespace jax_cutlass {

// Magnitudes are compared by their bits, so that NaN is the largest.
CUTLASS_DEVICE uint32_t magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

// Returns the largest magnitude in words that hold two 16-bit numbers each.
template <class Element, int kCount>
CUTLASS_DEVICE uint32_t largest_in(const uint32_t (&words)[kCount]) {
  uint32_t largest = 0;
  CUTLASS_PRAGMA_UNROLL
  for (uint32_t word : words) {
#if __CUDA_ARCH__ >= 860
    if constexpr (std::is_same_v<Element, BFloat16>) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(word));
      continue;
    }
#endif
    largest = __vmaxu2(largest, word & 0x7fff7fff);
  }
  const float2 pair = unpack<Element>(largest);
  return max(magnitude(pair.x), magnitude(pair.y));
}

CUTLASS_DEVICE float scale_for(uint32_t largest) {
  const float scale = fmaxf(__fmul_rn(__uint_as_float(largest), 1.f / 448), 0x1p-100f);
  return largest < 0x7f800000 ? scale : __uint_as_float(0x7fc00000);
}

// Does what `__frcp_rn` does for numbers in a scale's range. That one calls a function for other numbers, which would
// serialise a kernel's wgmmas.
CUTLASS_DEVICE float inverse_of(float scale) {
  float guess;
  asm("rcp.approx.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  return fmaf(guess, -fmaf(scale, guess, -1.f), guess);
}

// Rounds to the nearest e4m3 number, saturating. `low` goes to the low byte.
CUTLASS_DEVICE uint32_t to_fp8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  // CUDA's own stand-in goes through float64. Here an addition rounds: `unit`'s last bit is worth one of the result's.
  auto byte = [](float value) -> uint32_t {
    const float size = fminf(fabsf(value), 448.f);
    const uint32_t exponent = max(__float_as_uint(size) >> 23, 127u - 6), unit = (exponent + 20) << 23;
    const uint32_t code = __float_as_uint(__fadd_rn(size, __uint_as_float(unit))) - unit + 8 * (exponent - (127 - 6));
    return value == value ? code | (__float_as_uint(value) >> 24 & 0x80) : 0x7f;
  };
  return byte(low) | byte(high) << 8;
#endif
}

// Converts the four numbers in two words, times `inverse`, to e4m3.
template <class Element>
CUTLASS_DEVICE uint32_t four_to_fp8(uint32_t low, uint32_t high, float inverse) {
  const float2 a = unpack<Element>(low), b = unpack<Element>(high);
  return to_fp8(a.x * inverse, a.y * inverse) | to_fp8(b.x * inverse, b.y * inverse) << 16;
}

}  // namespace jax_cutlass
