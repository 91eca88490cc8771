// Finds INT4 scales, and turns INT4 values into 16-bit MMA fragments.
#pragma once

#include <algorithm>

#include "kernels/common/element.cuh"
#include "kernels/formats/format.h"

namespace jax_cutlass {

// How to read an INT4 weight's scales and zero points without a branch.
struct Int4Scales {
  int bytes;              // Of one scale
  uint32_t selectors[2];  // They move a lane's two scales to the top of a word each.
  bool is_float16, has_zero_points;
  uint32_t units_per_group, reciprocal;

  Int4Scales() = default;
  explicit Int4Scales(const Quantization& quantization)
      : bytes(size_of(quantization.w_scales[0].dtype)),
        selectors{bytes == 4 ? 0x3210u : 0x1044u, bytes == 4 ? 0x3210u : 0x3244u},
        is_float16(quantization.w_scales[0].dtype == DType::kFloat16),
        has_zero_points(quantization.zero_points[0]),
        units_per_group(std::max(quantization.group_size / kInt4Depth, 1)),
        reciprocal(ceil_div(1u << 31, units_per_group)) {
    require(quantization.group_size > 0 && quantization.group_size % kInt4Depth == 0,
            "an INT4 group must be a multiple of 32 long");
  }

  // The estimate is exact or one too large.
  CUTLASS_DEVICE int group_of(uint32_t unit) const {
    const uint32_t estimate = __umulhi(2 * unit, reciprocal);
    return estimate - (estimate * units_per_group > unit);
  }

  // Where this lane's two channels are among a unit's 16.
  static CUTLASS_DEVICE int own_pair() { return threadIdx.x % 32 / 4 * 2; }
};

// A lane's two channels of an INT4 unit, 8 apart: their scales, and what removes their zero points.
template <class Element>
class Int4Group {
 public:
  Int4Group() = default;

  // Both point to this lane's pair, and must be readable even if there are no zero points.
  CUTLASS_DEVICE Int4Group(const Int4Scales& format, const void* own_scales, const void* zero_points) {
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

  // Register `i` of the A fragment in `word`, less its zero point. That is exact, and is not yet scaled.
  CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i) const { return centred(word, i, offsets_[i % 2]); }

  static CUTLASS_DEVICE Pair<Element> centred(uint32_t word, int i, uint32_t offset) {
    uint32_t biased;  // `word & mask | base`, which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(word >> 4 * i), "n"(kBase));
    return __hsub2(as_pair<Element>(biased), as_pair<Element>(offset));
  }

  // Twice the power of two whose last bit is worth 1.
  static constexpr uint32_t kBase = std::is_same_v<Element, BFloat16> ? 0x43004300 : 0x64006400;
  static constexpr uint32_t kSymmetric = kBase | 0x00080008;  // The offset without zero points

  float2 scales;

 private:
  uint32_t offsets_[2];
};

}  // namespace jax_cutlass
