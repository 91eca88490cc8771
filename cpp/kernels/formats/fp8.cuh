// Finds FP8 scales, and widens FP8 values to 16 bits.
#pragma once

#include <cuda_fp8.h>

#include "kernels/common/element.cuh"
#include "kernels/formats/format.h"

namespace jax_cutlass {

// An FP8 operand has a scale for each block of 128 along k. A token's scales may all be the same one.
struct BlockScales {
  const float* data;
  int64_t group_stride;
  int row_stride, depth_stride;
  int first_row, row_shift;
  bool are_ones;  // If so, `data` is only somewhere safe to read.

  static BlockScales of_x(const Factor& x) {
    const Tensor& scales = x.scales;
    if (x.block_rows > 1) return of_blocks(x, 0);
    return {.data = scales.as<float>(), .row_stride = 1, .depth_stride = x.group_size ? 0 : int(scales.columns())};
  }

  // Takes the scales of the rows from `first_row` on.
  static BlockScales of_blocks(const Factor& factor, int first_row) {
    if (factor.channel_scales) return {.data = factor.channel_scales.as<float>(), .are_ones = true};
    const Tensor& scales = factor.scales;
    return {scales.as<float>(), scales.rows() * scales.columns(), int(scales.columns()), 1, first_row, 7};
  }

  // Returns where the scale of a row's first block is, from the start of its group's scales.
  CUTLASS_DEVICE uint32_t offset(int row) const { return ((first_row + row) >> row_shift) * row_stride; }
  CUTLASS_DEVICE const float* of_row(int row, int group) const { return data + group * group_stride + offset(row); }

  // Returns the scale, given what was read for it.
  CUTLASS_DEVICE float value(float read) const { return are_ones ? 1.f : read; }
};

// Widens the two e4m3 numbers in the low or high half of `bytes`, exactly.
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

}  // namespace jax_cutlass
