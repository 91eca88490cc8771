// This epilogue takes a tile's float32 accumulators to the output. The output is tiny beside the weights, so it goes
// element by element, which suits any n, and makes all its choices at run time.
#pragma once

#include "kernels/mma/tile_terms.cuh"
#include "kernels/streamer/schedule.cuh"

namespace jax_cutlass::streamer {

template <class Element, int MaxTokens, int MaxChannels, bool kScaled>
struct Epilogue : TileTerms<Element, MaxTokens, MaxChannels, kScaled> {
  // Writes share `part` of `parts` of the tile, whose accumulators are `sum(token, channel)`.
  template <class Sum>
  CUTLASS_DEVICE void write(const Params& p, const Tile& tile, int channels, int part, int parts, Sum sum) const {
    const int width = strip_width(p, channels), width_bits = __ffs(width) - 1;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = part * blockDim.x + threadIdx.x; i < tile.rows * width; i += parts * blockDim.x) {
      const int token = i >> width_bits, channel = i & (width - 1), column = tile.strip * width + channel;
      const TileRow row = this->rows[token];
      if (row.target < 0 || column >= p.n) continue;
      const auto term = [&](int at) {
        return row.dropped
                   ? 0.f
                   : scale_and_bias(sum(token, at), {kScaled ? this->scales[at] : 1.f, this->bias[at], row.scale});
      };

      float value = term(channel);
      if (p.activated) {
        const float up = p.gated ? term(channel + width) : 1.f;
        if (p.pre) {
          const int64_t index = int64_t{row.target} * p.n * (1 + p.gated) + column;
          p.pre.store<Element>(index, value);
          if (p.gated) p.pre.store<Element>(index + p.n, up);
        }
        p.activation.visit([&](auto function) { value = function(value, up).value; });
      }
      const int64_t index = int64_t{row.target} * p.n + column;
      if (p.atomic) {
        atomicAdd(static_cast<float*>(p.out.data) + index, value);
      } else {
        p.out.store<Element>(index,
                             this->beta == 0 ? value : fmaf(this->beta, p.c.template load<Element>(index), value));
      }
    }
  }
};

// Tells whether a tile writes output row `row`. A whole warp must call it.
CUTLASS_DEVICE bool is_written(const Params& p, const TileMap& tiles, int row) {
  if (!p.scatter) return row >= tiles.first_row() && row < tiles.end_row();
  // With so few work rows, searching them is cheaper than a buffer of marks, which would have to be cleared first.
  bool found = false;
#pragma unroll 4
  for (int i = tiles.first_row() + threadIdx.x % 32; i < tiles.end_row(); i += 32) {
    found |= p.scatter[i] == row && source_row(p, i) >= 0;
  }
  return __any_sync(kAllLanes, found);
}

// Gives `beta * c`, or 0, to the rows that no tile writes. A warp takes a row at a time.
template <class Element>
CUTLASS_DEVICE void fill_other_rows(const Params& p, const TileMap& tiles, int block, int blocks, int warps) {
  const float beta = beta_of(p);
  for (int64_t row = block * warps + threadIdx.x / 32; row < p.out_rows; row += blocks * warps) {
    if (!is_written(p, tiles, row)) fill_row<Element>(p, row, beta);
  }
}

}  // namespace jax_cutlass::streamer
