// Defines what the `mma.sync` kernels and the wgmma streamer are told about a `Product`, and about a tile of it.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/common/group_scan.cuh"
#include "kernels/formats/channel_scales.cuh"
#include "kernels/formats/fp8.cuh"
#include "kernels/formats/nibbles.cuh"
#include "kernels/mma/order.h"

namespace jax_cutlass::mma {

struct Params {
  int k, n;  // A gated product's `n` is that of one half.
  Groups groups;

  const void* x;
  const int* gather;
  int x_rows, x_pitch;

  // Pitches and strides count 16-bit words. The up half shares the gate half's.
  const void *w, *w_up;
  int w_pitch;
  int64_t w_stride;
  union {
    BlockScales fp8_scales[2];
    OverflowLists overflow;  // Compressed weights have these.
  };
  BlockScales x_scales;
  struct Nibbles {
    NibbleScales format;
    const char *scales[2], *zero_points[2];
    int pitch;  // These two count scales.
    int64_t group_stride;
  } nibbles;
  FloatArray bias, bias_up;
  int bias_pitch;

  const float *row_scale, *alpha, *beta;
  const int* scatter;
  bool atomic, activated, gated;
  ActivationFunction activation;
  FloatArray c, pre, out;
  int out_rows;
  ChannelScales channel_scales[2];
};

Params params_of(const Product& product);

// Tells whether both factors' rows start on 16-byte boundaries.
bool has_aligned_rows(const Product& product, const Params& params);

// Returns the most tiles along m that any sizes of so many groups can make.
int64_t most_row_tiles(int groups, int rows, int tokens);

// A tile is some rows of one group by one strip of channels, which are the columns of the product.
struct Tile {
  int group;
  int first_row;
  int rows;
  int strip;
};

// Returns how many columns of the output a tile of `channels` makes.
CUTLASS_HOST_DEVICE int strip_width(const Params& p, int channels) { return p.gated ? channels / 2 : channels; }

// Finds what one of a tile's channels stands for. The first half of a gated tile is the gate, and the second half is
// the same columns of the up projection, so that one block has both.
struct Channel {
  CUTLASS_DEVICE Channel(const Params& p, int channels, int strip, int channel) {
    const int width = strip_width(p, channels);
    is_up = channel >= width;
    column = strip * width + (is_up ? channel - width : channel);
  }

  bool is_up;
  int column;
};

// Returns the row of x that work row `row` reads, or -1 if its gather index drops it. With no index, all work rows may
// share one row.
template <bool kWaits = true>
CUTLASS_DEVICE int source_row(const Params& p, int row) {
  const int source = p.gather ? load_operand<kWaits>(p.gather + row) : min(row, p.x_rows - 1);
  return in_range(source, p.x_rows) ? source : -1;
}

}  // namespace jax_cutlass::mma
