// Converts whole stacks of weights between floats and a quantized format, with the bits of jax_cutlass/_formats.
#pragma once

#include "kernels/formats/format.h"

namespace jax_cutlass {

// This is the same weights in both forms. They have 4 bits, or are FP8 that is encoded with new scales for its
// channels. Those are in `scales`, and FP8's rows are padded to 16 bytes.
struct Conversion {
  Factor quantized;
  Tensor floats;  // `[matrices, k, n]`, or `[matrices, n, k]` with `k_last`. Its rows are padded to multiples of 8.
  bool k_last;
  int n, k;
  Tensor order;  // This optional `[matrices, k]` has the row of the floats for each stored place. It needs k first.

  // Throws unless the buffers have these dtypes and shapes.
  void check() const;
};

// Writes the codes that are nearest to the floats.
struct Encode : Conversion {
  bool finds_scales;        // If so, it first writes the scales and any zero points.
  bool finds_global_scale;  // If so, it also writes NVFP4's scale for each matrix.
  // This is scratch for scales that span several tiles: `[matrices, groups + 1, 2 * n]`, with n padded to 64.
  Tensor extents;
};

// Writes the floats. Each is computed in float32 and rounded once.
struct Decode : Conversion {};

void launch(Stream stream, const Encode& problem);
void launch(Stream stream, const Decode& problem);

}  // namespace jax_cutlass
