// Splits a load from a `FloatArray` in two, so that a thread need not wait for the number until it uses it.
#pragma once

#include "kernels/common/element.cuh"

namespace jax_cutlass {

CUTLASS_DEVICE uint32_t load_bits(const FloatArray& array, int64_t index) {
  if (array.is_float32) return static_cast<const uint32_t*>(array.data)[index];
  return static_cast<const uint16_t*>(array.data)[index];
}

template <class Element>
CUTLASS_DEVICE float from_bits(const FloatArray& array, uint32_t bits) {
  return array.is_float32 ? __uint_as_float(bits) : unpack<Element>(bits).x;
}

}  // namespace jax_cutlass
