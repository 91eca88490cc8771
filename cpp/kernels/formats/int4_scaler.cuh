// Turns INT4 values into the fragments that wgmma takes from registers.
#pragma once

#include "kernels/arch/wgmma.cuh"
#include "kernels/formats/int4.cuh"

namespace jax_cutlass::sm90 {

using Int4Fragments = uint32_t[2][4];  // A unit's two slices

// `weights(word, i)` gives register `i` of the fragment in `word`.
template <class Weights>
CUTLASS_DEVICE void to_fragments(const Weights& weights, uint2 words, Int4Fragments& to) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 8; ++i) {
    to[i / 4][i % 4] = as_word(weights(i < 4 ? words.x : words.y, i % 4));
    cute::warpgroup_fence_operand(to[i / 4][i % 4]);
  }
}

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

}  // namespace jax_cutlass::sm90
