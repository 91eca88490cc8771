// From a tile's float32 sums to the output. The output is tiny beside the weights, so this goes element by element,
// which suits any n, and makes all its choices at run time.
#pragma once

#include "kernels/streamer/schedule.cuh"

namespace jax_cutlass::streamer {

template <class Element>
CUTLASS_DEVICE void store(const FloatArray& array, int64_t index, float value) {
  if (array.is_float32) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<Element*>(array.data)[index] = Element(value);
  }
}

// With a beta of 0, `c` is never read: it may hold NaN.
CUTLASS_DEVICE float beta_of(const Params& p) { return p.c ? value_or(p.beta, 1.f) : 0.f; }

// Lives in shared memory.
template <class Element, int MaxTokens, int MaxChannels>
class Epilogue {
 public:
  // Fetches the tile's small operands ahead of time, off the path from the last MMA to the end of the kernel.
  // A barrier must come between this and `write`.
  CUTLASS_DEVICE void prepare(const Params& p, const Tile& tile, int channels) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x; i < tile.rows; i += blockDim.x) {
      const int row = tile.first_row + i, target = p.scatter ? p.scatter[row] : row;
      const bool dropped = source_row(p, row) < 0;
      rows_[i] = {.target = in_range(target, p.out_rows) && !(dropped && p.scatter) ? target : -1,
                  .scale = value_or(p.alpha, 1.f) * (p.row_scale ? p.row_scale[row] : 1.f),
                  .dropped = dropped};
    }
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x; i < channels; i += blockDim.x) {
      const Channel channel(p, channels, tile.strip, i);
      const FloatArray bias = channel.is_up ? p.bias_up : p.bias;
      const int64_t index = int64_t{tile.group} * p.bias_pitch + channel.column;
      bias_[i] = bias && channel.column < p.n ? bias.template load<Element>(index) : 0.f;
    }
    if (threadIdx.x == 0) beta_ = beta_of(p);
  }

  // Writes share `part` of `parts` of the tile, whose sums are `sum(token, channel)`.
  template <class Sum>
  CUTLASS_DEVICE void write(const Params& p, const Tile& tile, int channels, int part, int parts, Sum sum) const {
    const int width = strip_width(p, channels), width_bits = __ffs(width) - 1;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = part * blockDim.x + threadIdx.x; i < tile.rows * width; i += parts * blockDim.x) {
      const int token = i >> width_bits, channel = i & (width - 1), column = tile.strip * width + channel;
      const Row row = rows_[token];
      if (row.target < 0 || column >= p.n) continue;
      const auto term = [&](int at) { return row.dropped ? 0.f : row.scale * (sum(token, at) + bias_[at]); };

      float value = term(channel);
      if (p.activated) {
        const float up = p.gated ? term(channel + width) : 1.f;
        if (p.pre) {
          const int64_t index = int64_t{row.target} * p.n * (1 + p.gated) + column;
          store<Element>(p.pre, index, value);
          if (p.gated) store<Element>(p.pre, index + p.n, up);
        }
        value = p.activation(value) * up;
      }
      const int64_t index = int64_t{row.target} * p.n + column;
      if (p.atomic) {
        atomicAdd(static_cast<float*>(p.out.data) + index, value);
      } else {
        store<Element>(p.out, index, beta_ == 0 ? value : fmaf(beta_, p.c.template load<Element>(index), value));
      }
    }
  }

 private:
  struct Row {
    int target;  // -1 for nowhere
    float scale;
    bool dropped;  // Its sums are rubbish, and count as 0.
  };

  Row rows_[MaxTokens];
  float bias_[MaxChannels];
  float beta_;
};

// Whether a tile writes output row `row`. Needs a whole warp.
CUTLASS_DEVICE bool is_written(const Params& p, const TileMap& tiles, int row) {
  if (!p.scatter) return row >= tiles.first_row() && row < tiles.end_row();
  // With so few work rows, searching them is cheaper than a buffer of marks, which would have to be cleared first.
  bool found = false;
#pragma unroll 4
  for (int i = tiles.first_row() + threadIdx.x % 32; i < tiles.end_row(); i += 32) {
    found |= __ldg(p.scatter + i) == row && source_row(p, i) >= 0;
  }
  return __any_sync(kAllLanes, found);
}

// Gives `beta * c`, or 0, to the rows that no tile writes. A warp takes a row at a time.
template <class Element>
CUTLASS_DEVICE void fill_other_rows(const Params& p, const TileMap& tiles, int block, int blocks) {
  const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
  const float beta = beta_of(p);
  for (int64_t row = block * warps + threadIdx.x / 32; row < p.out_rows; row += blocks * warps) {
    if (is_written(p, tiles, row)) continue;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int64_t i = row * p.n + lane; i < (row + 1) * p.n; i += 32) {
      store<Element>(p.out, i, beta == 0 ? 0.f : beta * p.c.template load<Element>(i));
    }
    const int64_t pre_width = p.pre ? int64_t{p.n} * (1 + p.gated) : 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int64_t i = row * pre_width + lane; i < (row + 1) * pre_width; i += 32) store<Element>(p.pre, i, 0.f);
  }
}

}  // namespace jax_cutlass::streamer
