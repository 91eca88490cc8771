// Holds eight adjacent numbers as they lie in memory, so that vector loads can move them.
#pragma once

#include "kernels/common/element.cuh"

namespace jax_cutlass {

template <class Source>
struct alignas(16) Eight {
  uint32_t words[8 * sizeof(Source) / 4];

  CUTLASS_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<Source, float>) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? unpack<Source>(words[i / 2]).y : unpack<Source>(words[i / 2]).x;
    }
  }

  CUTLASS_DEVICE float4 half(int which) const {
    const Eight& own = *this;
    return {own[4 * which], own[4 * which + 1], own[4 * which + 2], own[4 * which + 3]};
  }
};

}  // namespace jax_cutlass
