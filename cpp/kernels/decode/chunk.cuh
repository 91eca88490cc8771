// Copies and multiplies a chunk, which is 2 KB of one expert's weights: 16 channels by 64, 128 or 256 of k. One warp
// does both, through a stage of its own, so that no barrier comes between them.
//
// The format is picked at run time, since a shared expert's often differs from the others'.
#pragma once

#include <cutlass/fast_math.h>

#include "kernels/decode/tiles.cuh"
#include "kernels/mma/scaled_operands.cuh"

namespace jax_cutlass::decode {

constexpr int kChannels = 16, kChunkBytes = 2048, kChunkUnits = kChunkBytes / kUnitBytes;
constexpr int kLongGroupUnits = 4;

enum class Layout : int { kKN, kNK, kFp8, kInt4, kMxfp4, kNvfp4 };

// This describes one product of the routed experts, or of the shared one.
struct Matrix : mma::Params {
  Layout layout;
  int depth, steps;              // A chunk has `depth` of k, and a strip of channels has `steps` chunks.
  cutlass::FastDivmod per_tile;  // See `Schedule`.
  bool has_long_groups;          // If so, every `kLongGroupUnits` of INT4's units share their scales.

  // These say where a stage has each part. The weights come first, so 0 stands for none.
  int scales_at, bias_at, group_scales_at, zero_points_at, rows_at;

  // The padding spreads the tokens over the banks.
  CUTLASS_HOST_DEVICE int row_bytes() const { return 2 * depth + 32 - 16 * (layout != Layout::kFp8); }
};

struct Chunk {
  const Matrix& m;
  int column, step, group, tile;
  uint32_t tokens;  // Each token of the tile has a bit.
  bool is_up;       // Whether it belongs to the up half of a gated product
};

// The compiler would keep every format's offsets for this lane in registers throughout the main loop, and spill.
CUTLASS_DEVICE int fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

using ChannelRows = mma::SwizzledRows<128, 16>;

// A stage of `[k, n]` weights has rows of 32 bytes, whose halves swap in every other four.
CUTLASS_DEVICE uint32_t depth_row_offset(int k, int half) { return 32 * k + 16 * (half ^ (k / 4 % 2)); }

// Whatever lies past the end of k or n arrives as zeros, here and below.
CUTLASS_DEVICE void load_values(const Chunk& c, uint32_t stage) {
  constexpr int kPasses = kChunkBytes / 512;
  const Matrix& m = c.m;
  const int lane = fresh_lane(), pitch = 2 * m.w_pitch;
  const char* matrix = static_cast<const char*>(c.is_up ? m.w_up : m.w) + 2 * c.group * m.w_stride;
  if (m.layout == Layout::kKN) {
    // Other blocks read the rest of each line, so it must stay in L2.
    const int k = c.step * m.depth + lane / 2, column = c.column + lane % 2 * 8, left = column < m.n ? m.k - k : 0;
    const char* source = matrix + int64_t{k} * pitch + 2 * column;
    const uint32_t target = stage + depth_row_offset(lane / 2, lane % 2);
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_async(target + 512 * pass, source + int64_t{16 * pass} * pitch, 16 * pass < left);
    }
  } else if (m.layout <= Layout::kFp8) {
    const int byte = c.step * 128 + lane % 8 * 16, row = c.column + lane / 8, left = byte < pitch ? m.n - row : 0;
    const char* source = matrix + int64_t{row} * pitch + byte;
    const uint32_t target = ptx::opaque(stage + ChannelRows::offset(lane / 8, lane % 8 * 16));
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_async_once(ChannelRows::moved(target, 4 * pass, 0), source + int64_t{4 * pass} * pitch,
                           4 * pass < left);
    }
  } else {
    const int byte = c.step * kChunkBytes + 16 * lane;
    const char* source = matrix + int64_t{c.column / kChannels} * pitch + byte;
    const uint32_t target = ptx::opaque(stage + 16 * lane);
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      ptx::copy_async_once(target + 512 * pass, source + 512 * pass, byte + 512 * pass < pitch);
    }
  }
}

// Copies the chunk's scales, its zero points and, at the start of k, its bias.
CUTLASS_DEVICE void load_terms(const Chunk& c, uint32_t stage) {
  const Matrix& m = c.m;
  const int lane = fresh_lane(), group = c.group;
  if (m.group_scales_at) {
    // Four lanes take each group's scales, and the first of them its zero points too.
    const auto& nibbles = m.nibbles;
    const int slot = lane / 4, part = lane % 4, bytes = nibbles.format.bytes;
    const int unit = m.has_long_groups ? slot * kLongGroupUnits : slot;
    const int own = nibbles.format.group_of(c.step * kChunkUnits + unit) * kChannels;
    const int64_t first = group * nibbles.group_stride + int64_t{c.column / kChannels} * nibbles.pitch + own;
    if (unit < kChunkUnits && part < bytes) {
      ptx::copy_async(stage + m.group_scales_at + 16 * (slot * bytes + part),
                      nibbles.scales[c.is_up] + first * bytes + 16 * part, own < nibbles.pitch);
    }
    if (unit < kChunkUnits && part == 0 && nibbles.format.has_zero_points) {
      ptx::copy_async(stage + m.zero_points_at + 16 * slot, nibbles.zero_points[c.is_up] + first, own < nibbles.pitch);
    }
  }
  if (m.scales_at && lane < kChannels) {
    const ChannelScales& whole = m.channel_scales[c.is_up];
    const int column = c.column + lane;
    const float* source = whole ? whole.find(group, column) : m.fp8_scales[c.is_up].of_row(column, group) + c.step;
    ptx::copy_word_async(stage + m.scales_at + 4 * lane, source, column < m.n);
  }
  if (m.bias_at && c.step == 0) {
    const FloatArray& bias = c.is_up ? m.bias_up : m.bias;
    const int bytes = bias.is_float32 ? 4 : 2, column = c.column + lane * (bias.is_float32 ? 4 : 8);
    const char* source = static_cast<const char*>(bias.data) + (int64_t{group} * m.bias_pitch + column) * bytes;
    if (lane < bytes) ptx::copy_async(stage + m.bias_at + 16 * lane, source, column < m.n);
  }
}

// Copies the chunk's range of k for each of the tile's tokens. `row_of(token, rank)` points to a token's row.
template <class RowOf>
CUTLASS_DEVICE void load_rows(const Chunk& c, uint32_t stage, RowOf row_of) {
  const int lane = fresh_lane(), k = c.step * c.m.depth + 8 * lane, row_bytes = c.m.row_bytes();
  const bool copies = 8 * lane < c.m.depth, is_valid = k < c.m.k;
  const uint32_t target = stage + c.m.rows_at + 16 * lane;
  CUTLASS_PRAGMA_NO_UNROLL
  for (uint32_t tokens = c.tokens, rank = 0; tokens; tokens &= tokens - 1, ++rank) {
    if (copies) ptx::copy_async(target + rank * row_bytes, row_of(__ffs(tokens) - 1, rank) + k, is_valid);
  }
}

// Returns a token's row in the stage. One that the tile lacks gets another's, and its results are dropped.
CUTLASS_DEVICE const char* staged_row(const Chunk& c, const char* stage, int token) {
  const int rank = c.tokens >> token & 1 ? rank_among(c.tokens, token) : 0;
  return stage + c.m.rows_at + rank * c.m.row_bytes();
}

template <class Element>
CUTLASS_DEVICE void multiply_floats(const Chunk& c, const char* stage, float (&sums)[4]) {
  const int lane = fresh_lane();
  const char* rows = staged_row(c, stage, lane % 8) + lane / 8 * 16;
  uint32_t a[4][4], b[8];
  if (c.m.layout == Layout::kKN) {
    const char* first = stage + depth_row_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto& source = *reinterpret_cast<const cute::uint128_t*>(first + 512 * i);
      cute::SM75_U16x8_LDSM_T::copy(source, a[i][0], a[i][1], a[i][2], a[i][3]);
    }
  } else {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i)
      mma::read_matrices(stage + ChannelRows::offset(lane % 16, 32 * i + lane / 16 * 16), a[i]);
  }
  mma::read_matrices(rows, b), mma::read_matrices(rows + 64, b + 4);
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 4; ++i) mma::mma_sync<Element>(sums, a[i], b + 2 * i);
}

// The order of k is that of `mma::WeightsFp8`.
template <class Element>
CUTLASS_DEVICE void multiply_fp8(const Chunk& c, const char* stage, float (&sums)[4]) {
  const int lane = fresh_lane();
  const char* rows = staged_row(c, stage, lane / 4) + lane % 4 * 8;
  CUTLASS_PRAGMA_UNROLL
  for (int k = 0; k < kFp8Block; k += 32) {
    uint32_t bytes[4];
    mma::read_matrices(stage + ChannelRows::offset(lane % 16, k + lane / 16 * 16), bytes);
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t a[4];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) a[i] = widen_fp8<Element>(bytes[2 * half + i % 2], i / 2);
      const auto pairs = mma::read<uint2>(rows + 2 * (k + 16 * half));
      const uint32_t b[2] = {pairs.x, pairs.y};
      mma::mma_sync<Element>(sums, a, b);
    }
  }
}

// The weights stay exact, and the scales multiply the accumulators of each run of `kRun` units.
template <class Element, class Codec, int kRun>
CUTLASS_DEVICE void multiply_nibbles(const Chunk& c, const char* stage, float (&sums)[4]) {
  const int lane = fresh_lane();
  const NibbleScales format = c.m.nibbles.format;
  const int scale_bytes = Codec::kUnitIsGroup ? Codec::kPlainScaleBytes : format.bytes;
  const char *values = stage + 8 * lane, *rows = staged_row(c, stage, lane % 8) + lane / 8 * 16;
  const char* scales = stage + c.m.group_scales_at + NibbleScales::own_pair() * scale_bytes;
  const char* zero_points = stage + c.m.zero_points_at + NibbleScales::own_pair();
  // The limit keeps ptxas from starting so many runs at once that it spills.
#pragma unroll(kRun == 1 ? 2 : 1)
  for (int run = 0; run < kChunkUnits / kRun; ++run) {
    const typename Codec::template Group<Element> group(format, scales + run * kChannels * scale_bytes,
                                                        zero_points + run * kChannels);
    float unscaled[4] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const auto words = mma::read<uint2>(values + (run * kRun + i) * kUnitBytes);
      uint32_t a[8], b[4];
      mma::read_matrices(rows + (run * kRun + i) * 2 * kUnitDepth, b);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) a[j] = as_word(group.centred(j < 4 ? words.x : words.y, j));
      mma::mma_sync<Element>(unscaled, a, b), mma::mma_sync<Element>(unscaled, a + 4, b + 2);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], i / 2 ? group.scales.y : group.scales.x, sums[i]);
  }
}

// Gives `sums`, which start at 0, the chunk's product as an MMA's accumulators, with its scales and its bias.
template <class Element>
CUTLASS_DEVICE void multiply(const Chunk& c, const char* stage, float (&sums)[4]) {
  const Matrix& m = c.m;
  if (m.has_long_groups) {
    multiply_nibbles<Element, Int4, kLongGroupUnits>(c, stage, sums);
  } else if (m.layout <= Layout::kNK) {
    multiply_floats<Element>(c, stage, sums);
  } else if (m.layout == Layout::kFp8) {
    multiply_fp8<Element>(c, stage, sums);
  } else if (m.layout == Layout::kInt4) {
    multiply_nibbles<Element, Int4, 1>(c, stage, sums);
  } else if (m.layout == Layout::kMxfp4) {
    multiply_nibbles<Element, Mxfp4, 1>(c, stage, sums);
  } else {
    multiply_nibbles<Element, Nvfp4, 1>(c, stage, sums);
  }
  const int channel = fresh_lane() / 4;
  if (m.scales_at) {
    const float* scales = reinterpret_cast<const float*>(stage + m.scales_at) + channel;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] *= scales[i / 2 * 8] * m.channel_scales[0].factor;
  }
  if (m.bias_at && c.step == 0) {
    FloatArray bias = c.is_up ? m.bias_up : m.bias;
    bias.data = const_cast<char*>(stage + m.bias_at);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += bias.load<Element>(channel + i / 2 * 8);
  }
}

}  // namespace jax_cutlass::decode
