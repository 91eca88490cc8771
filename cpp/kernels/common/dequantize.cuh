// Reads scales, and turns INT4 and FP8 values into 16-bit MMA fragments.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>

#include "kernels/common/element.cuh"
#include "kernels/common/quantized.h"

namespace jax_cutlass {

// An FP8 operand's scales, one for each block of 128 along k.
struct BlockScales {
  const float* data;
  int64_t group_stride;
  int row_stride, depth_stride;
  int first_row, row_shift;

  static BlockScales of_x(const Quantization& quantization) {
    const Tensor& scales = quantization.x_scales;
    if (quantization.x_block_rows > 1) return of_blocks(scales, 0);
    return {.data = scales.as<float>(), .row_stride = 1, .depth_stride = int(scales.columns())};
  }

  // Of the rows from `first_row` on.
  static BlockScales of_blocks(const Tensor& scales, int first_row) {
    return {scales.as<float>(), scales.rows() * scales.columns(), int(scales.columns()), 1, first_row, 7};
  }

  // Where the scale of a row's first block is, from the start of its group's.
  CUTLASS_DEVICE uint32_t offset(int row) const { return ((first_row + row) >> row_shift) * row_stride; }
  CUTLASS_DEVICE const float* of_row(int row, int group) const { return data + group * group_stride + offset(row); }
};

template <class Element>
using Pair = std::conditional_t<std::is_same_v<Element, BFloat16>, __nv_bfloat162, __half2>;

template <class Element>
CUTLASS_DEVICE Pair<Element> as_pair(uint32_t word) {
  return reinterpret_cast<Pair<Element>&>(word);
}

template <class Two>
CUTLASS_DEVICE uint32_t as_word(Two pair) {
  return reinterpret_cast<uint32_t&>(pair);
}

// The two e4m3 numbers in the low or high half of `bytes`, exactly.
template <class Element>
CUTLASS_DEVICE uint32_t widen_fp8(uint32_t bytes, int half) {
#if __CUDA_ARCH__ >= 890
  const uint32_t word = as_word(__nv_cvt_fp8x2_to_halfraw2(bytes >> 16 * half, __NV_E4M3));
#else
  // CUDA's own stand-in for that instruction branches and loops. As float16, the same bits are 256 times too small.
  // Only NaN's carry into the exponent's top bit, which makes them NaN again.
  const uint32_t spread = __byte_perm(bytes, 0, half ? 0x3424 : 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
  const uint32_t small = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  const uint32_t word = as_word(__hmul2(as_pair<Float16>(small), as_pair<Float16>(0x5c005c00)));
#endif
  if constexpr (std::is_same_v<Element, Float16>) return word;
  const float2 values = unpack<Float16>(word);
  return pack<Element>(values.x, values.y);
}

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
