#include "kernels/formats/format.h"

#include "kernels/common/contract.h"

namespace jax_cutlass {
namespace {

void check_fp8(const Factor& factor, int64_t matrices, int64_t rows, int64_t k) {
  expect(factor.values, {DType::kFloat8E4M3}, {matrices, rows, k});
  require(bool(factor.scales) != bool(factor.channel_scales), "FP8 needs scales for its blocks or for its channels");
  const bool is_one_group = factor.group_size > 0;
  require(!is_one_group || (factor.block_rows == 1 && factor.group_size >= k), "an FP8 group is 128 long, or a row");
  const int64_t blocks = is_one_group ? 1 : ceil_div<int64_t>(k, kFp8Block);
  require(factor.block_rows == 1 || factor.block_rows == kFp8Block, "an FP8 block has 1 or 128 rows");
  if (factor.block_rows == 1) return expect(factor.scales, {DType::kFloat32}, {matrices, blocks, rows});
  expect(factor.scales, {DType::kFloat32}, {matrices, ceil_div<int64_t>(rows, kFp8Block), blocks});
}

void check_nibbles(const Factor& factor, int64_t matrices, int64_t rows, int64_t k) {
  const int64_t strips = ceil_div<int64_t>(rows, kUnitChannels), units = ceil_div<int64_t>(k, kUnitDepth);
  expect(factor.values, {DType::kInt32}, {matrices, strips, units * kUnitBytes / 4});
  require(bool(factor.scales), "4-bit weights need scales");
  if (factor.format == Format::kFp4) {
    require(factor.group_size == (factor.channel_scales ? kNvfp4Group : kMxfp4Group),
            "an FP4 group is 32 long, or 16 with a global scale");
    const int64_t scales = units * (kUnitDepth / factor.group_size) * kUnitChannels;
    return expect(factor.scales, {DType::kUInt8}, {matrices, strips, scales});
  }
  require(factor.group_size > 0 && factor.group_size % kUnitDepth == 0, "an INT4 group must be a multiple of 32 long");
  // A channel that is one group has a scale even if it is empty.
  const int64_t scales = k ? ceil_div<int64_t>(k, factor.group_size) * kUnitChannels : kAnyLength;
  expect(factor.scales, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {matrices, strips, scales});
  expect(factor.zero_points, {DType::kUInt8}, {matrices, strips, scales});
}

void check_compressed(const Factor& factor, int64_t matrices, int64_t rows, int64_t k) {
  const int64_t strips = ceil_div<int64_t>(rows, kUnitChannels), blocks = ceil_div<int64_t>(k, kCompressedDepth);
  require(factor.scales && factor.overflow() && factor.group_size == kCompressedDepth,
          "compressed weights need a header for each 64 of k, and an overflow list");
  constexpr int kBlockWords = kCompressedDepth / kUnitDepth * kCompressedPlanes * kUnitBytes / 4;
  expect(factor.values, {DType::kInt32}, {matrices, strips, blocks * kBlockWords});
  expect(factor.scales, {DType::kInt32}, {matrices, strips, blocks * kHeaderWords});
  expect(factor.overflow(), {DType::kInt32}, {matrices, kAnyLength});
}

}  // namespace

void Factor::check(DType element, int64_t matrices, int64_t rows, int64_t k) const {
  require(!scales || (format != Format::kFloat && format != Format::kRounded && format != Format::kPlainFp8),
          "this format has no scales");
  require(!channel_scales || format == Format::kFp8 || format == Format::kFp4, "this format has no channel scales");
  expect(channel_scales, {DType::kFloat32}, {matrices, channel_scales.columns() == 1 ? 1 : rows});
  require(!zero_points || overflow() || format == Format::kInt4, "only INT4 has zero points");
  switch (format) {
    case Format::kFloat:
    case Format::kRounded:
      return expect(values, {element}, {matrices, rows, k});
    case Format::kPlainFp8:
      return expect(values, {DType::kFloat8E4M3, DType::kFloat8E5M2}, {matrices, rows, k});
    case Format::kFp8:
      return check_fp8(*this, matrices, rows, k);
    case Format::kInt4:
    case Format::kFp4:
      return check_nibbles(*this, matrices, rows, k);
    case Format::kCompressed:
      require(element == DType::kBFloat16, "compressed weights are bfloat16");
      return check_compressed(*this, matrices, rows, k);
  }
}

}  // namespace jax_cutlass
