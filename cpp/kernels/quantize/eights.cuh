// The quantizing kernels' threads take numbers eight at a time.
#pragma once

#include "kernels/formats/fp8_rounding.cuh"

namespace jax_cutlass {

constexpr int kSide = 8;

template <class Value>
CUTLASS_DEVICE uint2 quantize_eight(float scale, Value value) {
  const float inverse = inverse_of(scale);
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
    if constexpr (std::is_same_v<Source, float>) {
      uint32_t largest = 0;
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t word : words) largest = max(largest, word & 0x7fffffff);
      return largest;
    } else {
      return largest_in<Source>(words);
    }
  }
};

}  // namespace jax_cutlass
