// The small-M products, which stream each weight once at the speed of memory. They take any k and n above 0.
#pragma once

#include <optional>

#include "kernels/common/quantized.h"

namespace jax_cutlass::streamer {

// How the work is dealt out. `schedule.cuh` draws the partitions.
struct Plan {
  int tokens, channels, depth;  // These name a row of `kVariants`.
  int split;                    // Split-K: the blocks of a cluster that share each tile. Above 1 it needs Hopper.
  Tensor partials;              // Stream-K, if present: float32 scratch, [blocks, 2, tokens * channels].
};

// `out = alpha * row_scale * (x[gather] @ w[group] + bias[group]) + beta * c`, or an activation of the bracket.
// All but `x`, `w` and `out` are optional. Without `group_sizes` the groups are equal.
struct Product {
  Plan plan;
  Tensor x, gather;
  Tensor w, bias;
  bool transpose_w;
  Quantization quantization;  // For e4m3 `w`, perhaps with e4m3 `x`, or for INT4 `w`
  DType element;              // The type of every 16-bit array in the call
  Tensor group_sizes, group_offset;
  Tensor row_scale, alpha, c, beta;

  // Row `i` goes to row `scatter[i]`. The indices are unique, unless `atomic` adds rows to what a float32 `out` holds.
  Tensor scatter;
  bool atomic;

  // A gated product has the up half beside the gate half in `w` and `bias`, or apart in `w_up` and `bias_up`.
  std::optional<Activation> activation;
  bool gated;
  Tensor w_up, bias_up;
  Tensor pre;  // What the activation was applied to, gate half first

  Tensor out;
};

void launch(Stream stream, const Product& product);

}  // namespace jax_cutlass::streamer
