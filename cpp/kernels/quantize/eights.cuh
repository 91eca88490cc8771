// The quantizing kernels' threads take numbers eight at a time.
#pragma once

#include "kernels/common/eight.cuh"
#include "kernels/formats/fp8_quantize.cuh"

namespace jax_cutlass {

constexpr int kSide = 8;

template <class Value>
CUTLASS_DEVICE uint2 quantize_eight(float scale, Value value) {
  const float inverse = inverse_of(scale);
  auto two = [&](int i) { return to_fp8(value(i) * inverse, value(i + 1) * inverse); };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

// Returns the bits of the largest magnitude.
template <class Source>
CUTLASS_DEVICE uint32_t largest_of(const Eight<Source>& eight) {
  if constexpr (std::is_same_v<Source, float>) {
    uint32_t largest = 0;
    CUTLASS_PRAGMA_UNROLL
    for (uint32_t word : eight.words) largest = max(largest, word & 0x7fffffff);
    return largest;
  } else {
    return largest_in<Source>(eight.words);
  }
}

}  // namespace jax_cutlass
