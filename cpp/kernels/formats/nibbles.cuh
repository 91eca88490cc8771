// What the 4-bit formats share. Each has a codec, a struct on which the kernels' loaders are templates:
//
//   Group<Element>        a lane's share of a group: `centred` gives exact values, and `scales` multiply their sums
//   Scaler<Element>       gives the group's weights, scaled
//   PlainScaler<Element>  the same in fewer instructions, for the common kind of scales
//   kUnitIsGroup          whether every unit has scales of its own, and no zero points
//   kMostScaleBytes       the size of a scale, and `kPlainScaleBytes` that of a common one
//   kNeedsBFloat16        whether the scalers do, since scaled weights may be out of float16's range
//   kUncommonBits         those of a word of scales, any of which rules out the plain scaler
//
// All take a unit's register `i`, from 0 to 7, out of its word `i / 4`. The register is of channel `i % 2` of the
// lane's.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/formats/format.h"

namespace jax_cutlass {

// How to read a 4-bit weight's scales and zero points without a branch. NVFP4's two for a unit count as one.
struct NibbleScales {
  int bytes;              // Of one scale
  uint32_t selectors[2];  // They move a lane's two float scales to the top of a word each.
  bool is_float16, has_zero_points;
  uint32_t units_per_group, reciprocal;

  NibbleScales() = default;
  explicit NibbleScales(const Factor& w)
      : bytes(size_of(w.scales.dtype) * ceil_div(kUnitDepth, w.group_size)),
        selectors{bytes == 4 ? 0x3210u : 0x1044u, bytes == 4 ? 0x3210u : 0x3244u},
        is_float16(w.scales.dtype == DType::kFloat16),
        has_zero_points(w.zero_points),
        units_per_group(ceil_div(w.group_size, kUnitDepth)),
        reciprocal(ceil_div(1u << 31, units_per_group)) {}

  // How many a strip has.
  int64_t count(const Tensor& scales) const { return scales.columns() * size_of(scales.dtype) / bytes; }

  // The estimate is exact or one too large.
  CUTLASS_DEVICE int group_of(uint32_t unit) const {
    const uint32_t estimate = __umulhi(2 * unit, reciprocal);
    return estimate - (estimate * units_per_group > unit);
  }

  // Where this lane's two channels are among a unit's 16.
  static CUTLASS_DEVICE int own_pair() { return threadIdx.x % 32 / 4 * 2; }
};

// The low or the high number of `pair`, twice. An instruction that takes it does this for nothing.
template <class Two>
CUTLASS_DEVICE Two twice(Two pair, int half) {
  return half ? Two{pair.y, pair.y} : Two{pair.x, pair.x};
}

}  // namespace jax_cutlass
