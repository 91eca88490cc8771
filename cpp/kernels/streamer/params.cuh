// What the streamer's kernels are told about a call. `streamer.h` says what the arrays mean.
#pragma once

#include <cutlass/fast_math.h>

#include "kernels/common/activation.cuh"
#include "kernels/common/dequantize.cuh"
#include "kernels/common/group_scan.cuh"
#include "kernels/streamer/variants.h"

namespace jax_cutlass::streamer {

struct Params {
  int k, n;  // A gated product's `n` is that of one half.
  Groups groups;
  int steps;  // Stages along k

  // The host prepares these divisions, since they stand between the start of a block and its first load.
  cutlass::FastDivmod strips;           // Tiles along n
  cutlass::FastDivmod equal_row_tiles;  // Tiles along m in each group, if the groups are equal
  int equal_rows;

  // The grid is `tile_blocks` that multiply, then those that fill the rows which no tile writes.
  int tile_blocks;
  cutlass::FastDivmod split;
  float* partials;

  const void* x;
  const int* gather;
  int x_rows;

  // Pitches and strides count 16-bit words. The up half shares the gate half's.
  const void *w, *w_up;
  int w_pitch;
  int64_t w_stride;
  BlockScales fp8_scales[2], x_scales;
  struct Int4 {
    Int4Scales format;
    const char *scales[2], *zero_points[2];
    int pitch;  // These two count scales.
    int64_t group_stride;
  } int4;
  FloatArray bias, bias_up;
  int bias_pitch;

  const float *row_scale, *alpha, *beta;
  const int* scatter;
  bool atomic, activated, gated;
  ActivationFunction activation;
  FloatArray c, pre, out;
  int out_rows;
};

// The columns of the output that a tile of `channels` makes.
CUTLASS_HOST_DEVICE int strip_width(const Params& p, int channels) { return p.gated ? channels / 2 : channels; }

// What one of a tile's channels stands for. The first half of a gated tile is the gate, and the second half is the
// same columns of the up projection, so that one block has both.
struct Channel {
  CUTLASS_DEVICE Channel(const Params& p, int channels, int strip, int channel) {
    const int width = strip_width(p, channels);
    is_up = channel >= width;
    column = strip * width + (is_up ? channel - width : channel);
  }

  bool is_up;
  int column;
};

// The row of x that work row `row` reads, or -1 if its gather index drops it.
CUTLASS_DEVICE int source_row(const Params& p, int row) {
  const int source = p.gather ? __ldg(p.gather + row) : row;
  return in_range(source, p.x_rows) ? source : -1;
}

}  // namespace jax_cutlass::streamer
