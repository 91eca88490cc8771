// Fetches the terms that an epilogue needs beside a tile's accumulators.
#pragma once

#include "kernels/epilogue_math.cuh"
#include "kernels/mma/params.cuh"

namespace jax_cutlass::mma {

// With a beta of 0, `c` is never read: it may hold NaN.
CUTLASS_DEVICE float beta_of(const Params& p) { return p.c ? value_or(p.beta, 1.f) : 0.f; }

// A row's terms take one load. A NaN scale cannot stand for `dropped`: ptxas 13.0 folds a choice between it and a
// constant to the NaN.
struct alignas(8) TileRow {
  int target : 31;       // This is the row of the output, or -1 for none.
  unsigned dropped : 1;  // If so, the row's accumulators are rubbish, and count as 0.
  float scale;
};

// The terms live in shared memory. `kScaled` says whether the weights may have channel scales.
template <class Element, int MaxTokens, int MaxChannels, bool kScaled>
struct TileTerms {
  static constexpr bool kHasScales = kScaled;

  // Fetches the tile's small operands ahead of time, off the path from the last MMA to the end of the kernel.
  // The block's first `threads` call this, and a barrier must come before they read them.
  template <bool kWaits = true>
  CUTLASS_DEVICE void prepare(const Params& p, const Tile& tile, int channels, int threads, bool has_group = true) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x; i < tile.rows; i += threads) {
      const int row = tile.first_row + i, target = p.scatter ? load_operand<kWaits>(p.scatter + row) : row;
      const float scale = p.row_scale ? load_operand<kWaits>(p.row_scale + row) : 1.f;
      const bool dropped = !has_group || source_row<kWaits>(p, row) < 0;
      rows[i] = {.target = in_range(target, p.out_rows) && !(dropped && p.scatter) ? target : -1,
                 .dropped = dropped,
                 .scale = value_or(p.alpha, 1.f) * scale};
    }
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x; i < channels; i += threads) {
      const Channel channel(p, channels, tile.strip, i);
      const FloatArray half = channel.is_up ? p.bias_up : p.bias;
      const int64_t index = int64_t{tile.group} * p.bias_pitch + channel.column;
      const ChannelScales& own_scales = p.channel_scales[channel.is_up];
      const float scale =
          kScaled && own_scales && has_group ? own_scales.load<kWaits>(tile.group, channel.column) : 1.f;
      bias[i] = half && has_group && channel.column < p.n ? half.template load<Element>(index) : 0.f;
      if constexpr (kScaled) scales[i] = scale;
    }
    if (threadIdx.x == 0) beta = beta_of(p);
  }

  alignas(16) float bias[MaxChannels];
  float scales[kScaled ? MaxChannels : 1];
  TileRow rows[MaxTokens];
  float beta;
};

// Gives `beta * c`, or 0, to a row that no tile writes. A whole warp must call it.
template <class Element>
CUTLASS_DEVICE void fill_row(const Params& p, int64_t row, float beta) {
  const int lane = threadIdx.x % 32;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int64_t i = row * p.n + lane; i < (row + 1) * p.n; i += 32) {
    p.out.store<Element>(i, beta == 0 ? 0.f : beta * p.c.template load<Element>(i));
  }
  const int64_t pre_width = p.pre ? int64_t{p.n} * (1 + p.gated) : 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int64_t i = row * pre_width + lane; i < (row + 1) * pre_width; i += 32) p.pre.store<Element>(i, 0.f);
}

}  // namespace jax_cutlass::mma
