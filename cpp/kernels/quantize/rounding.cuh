// Finds a block's scale, and rounds it to e4m3. `quantize_blocks` in jax_cutlass/_formats/fp8.py must give the same
// bits.
#pragma once

#include "kernels/formats/fp8.cuh"

namespace jax_cutlass {

constexpr int kSide = 8;  // The numbers that a thread rounds at a time

// Magnitudes are compared by their bits, so that NaN is the largest.
CUTLASS_DEVICE uint32_t magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

CUTLASS_DEVICE float scale_for(uint32_t largest) {
  const float scale = fmaxf(__fmul_rn(__uint_as_float(largest), 1.f / 448), 0x1p-100f);
  return largest < 0x7f800000 ? scale : __uint_as_float(0x7fc00000);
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

template <class Value>
CUTLASS_DEVICE uint2 quantize_eight(float scale, Value value) {
  const float inverse = __frcp_rn(scale);
  auto two = [&](int i) { return to_fp8(value(i) * inverse, value(i + 1) * inverse); };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

// Eight adjacent numbers, as they lie in memory.
template <class Source>
struct alignas(16) Eight {
  uint32_t words[kSide * sizeof(Source) / 4];

  CUTLASS_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<Source, float>) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? unpack<Source>(words[i / 2]).y : unpack<Source>(words[i / 2]).x;
    }
  }

  CUTLASS_DEVICE uint32_t largest() const {
    uint32_t largest = 0;
    CUTLASS_PRAGMA_UNROLL
    for (uint32_t word : words) {
      largest = sizeof(Source) == 4 ? max(largest, word & 0x7fffffff) : __vmaxu2(largest, word & 0x7fff7fff);
    }
    if constexpr (sizeof(Source) == 4) return largest;
    const float2 pair = unpack<Source>(largest);
    return max(magnitude(pair.x), magnitude(pair.y));
  }
};

}  // namespace jax_cutlass
