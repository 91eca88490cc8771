// What turns a quantized operand's values into numbers. docs/formats.md has the layouts.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass {

constexpr int kFp8Block = 128;

// INT4 weights are int32 `[groups, n / 16, k / 32 * 64]`: a unit of 16 channels by 32 of k takes two words for each
// lane.
constexpr int kInt4Channels = 16, kInt4Depth = 32, kInt4UnitBytes = 256;

struct Quantization {
  // FP8: float32 `[groups, n / 128, k / 128]`, or absent for 1. INT4: `[groups, n / 16, k / group_size * 16]`.
  // The second of each belongs to the second weight, if there is one.
  Tensor w_scales[2];
  Tensor zero_points[2];  // INT4: bytes laid out like the scales, or absent for 8
  int group_size;         // INT4

  // For FP8 `x`: `[k / 128, rows]` if `x_block_rows` is 1, else `[rows / 128, k / 128]`. Absent for 1.
  Tensor x_scales;
  int x_block_rows;
};

}  // namespace jax_cutlass
