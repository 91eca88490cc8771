// Describes the formats in which a product's factors come. docs/quantization.md has their layouts.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass {

// `kRounded` is rows that have been rounded to FP8, and are held in 16 bits.
enum class Format : int { kFloat, kPlainFp8, kFp8, kInt4, kFp4, kCompressed, kRounded };

// Calls spell the formats so, in the same order.
constexpr std::string_view kFormatNames[] = {"float", "plain fp8", "fp8", "int4", "fp4", "compressed", "rounded"};

constexpr bool is_fp8(Format format) { return format == Format::kPlainFp8 || format == Format::kFp8; }

constexpr int kFp8Block = 128;

// 4-bit values are int32 `[groups, n / 16, k / 32 * 64]`: a unit of 16 channels by 32 of k takes two words for each
// lane.
constexpr int kUnitChannels = 16, kUnitDepth = 32, kUnitBytes = 256;

// A compressed unit has three such planes of words. A block of two units has a header of 8 words, in `scales`.
constexpr int kCompressedDepth = 64, kCompressedPlanes = 3, kHeaderWords = 8;

constexpr int kMxfp4Group = 32, kNvfp4Group = 16;

// A factor is the tokens, or a stack of weights, with whatever turns their values into numbers. All but floats have k
// last.
struct Factor {
  Format format;
  Tensor values;

  // FP8's scales are float32 `[groups, rows / 128, k / 128]`, or `[k / group_size, rows]` if `block_rows` is 1. Those
  // of 4-bit weights are `[groups, n / 16, k / group_size * 16]`: floats for INT4, and bytes for FP4.
  Tensor scales;
  Tensor zero_points;  // INT4's are bytes laid out like the scales. Without them, every zero point is 8.
  int block_rows;      // So many rows of FP8 share a scale.
  int group_size;      // So much of k shares a scale. For FP8, 0 stands for 128.

  // A weight's channel scales are float32 `[groups, n]` or `[groups, 1]`, and multiply its accumulators. FP8 has either
  // these or `scales`.
  Tensor channel_scales;

  explicit operator bool() const { return bool(values); }

  // Compressed weights have no zero points. In their place is int32 `[groups, any]`, with the corrections of the blocks
  // whose headers cannot hold them.
  Tensor overflow() const { return format == Format::kCompressed ? zero_points : Tensor{}; }

  // These return how many planes a unit of packed weights has, and how many bytes of `scales` one of its channels.
  int planes() const { return format == Format::kCompressed ? kCompressedPlanes : 1; }
  int scale_bytes() const {
    if (format == Format::kCompressed) return 4 * kHeaderWords / kUnitChannels;
    return size_of(scales.dtype) * ceil_div(kUnitDepth, group_size);
  }

  bool is_stored_like(const Factor& other) const {
    return format == other.format && values.dtype == other.values.dtype && values.rows() == other.values.rows() &&
           scales.dtype == other.scales.dtype && group_size == other.group_size &&
           bool(zero_points) == bool(other.zero_points) && bool(channel_scales) == bool(other.channel_scales);
  }

  // Throws unless this is `matrices` of `rows` by `k` numbers. A float's dtype is `element`.
  void check(DType element, int64_t matrices, int64_t rows, int64_t k) const;
};

}  // namespace jax_cutlass
