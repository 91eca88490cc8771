// Quantizes a stack of matrices to e4m3, along either axis or both.
#pragma once

#include "kernels/formats/format.h"

namespace jax_cutlass {

// `a` is `[matrices, rows, columns]`, and its rows are a multiple of 8 long. A block is 128 long on the axis that is
// last in its values, and `block_rows`, 1 or 128, on the other. Scales are laid out as those of a `Factor`.
struct Quantize {
  Tensor a;
  int block_rows;
  Tensor values, scales;                        // These are optional.
  Tensor transposed_values, transposed_scales;  // These are optional, and need a multiple of 8 rows.
  bool concurrent;  // If so, it shares no buffer with the launch ahead, and need not wait for it.
  // If so, few rows let the next launch start at once. Before its own wait, that one then reads nothing of the launch
  // ahead of this one.
  bool releases_at_once;
};

void launch(Stream stream, const Quantize& problem);

// This quantizes with one scale for each row, so `scales` is `[matrices, 1, rows]`.
struct QuantizeRows {
  Tensor a, values, scales;
};

void launch(Stream stream, const QuantizeRows& problem);

// This rounds the rows of a matrix to e4m3 for W4A8, each with a power of two for its scale. With `scales`, the values
// are FP8, in whole units, in the order in which 4-bit weights are cheapest to decode: a unit's byte `16 * r + 4 * t +
// b` has the k `2 * t + 16 * r + 8 * (b % 2) + b / 2`. Without, they are the same numbers in 16 bits.
struct RoundRows {
  Tensor a, values, scales;
  // With one of these, row `i` of the results is row `gather[i]` of `a`, or row `i` of `a` goes to each of the rows
  // `scatter[i]`. A row that no index in range names is left as it was.
  Tensor gather, scatter;
  bool concurrent;        // If so, it shares no buffer with the launch ahead, and need not wait for it.
  bool releases_at_once;  // If so, the next launch must read nothing of the one ahead of this before its own wait.
};

void launch(Stream stream, const RoundRows& problem);

}  // namespace jax_cutlass
