// The grouped products, for any number of rows.
#pragma once

#include "kernels/formats/format.h"

namespace jax_cutlass {

// How a cluster of two blocks shares its 256 x 256 tile of the output.
enum class TileLayout : int {
  kTall,  // Each block takes all the rows and half the columns.
  kWide,  // Each block takes half the rows and all the columns.
};

struct Schedule {
  Tensor group_sizes;
  Tensor group_offset;  // Optional
  Tensor counter;       // Optional int32 scratch. With it, clusters claim tiles as they go instead of taking turns.
  TileLayout layout;
  bool unswapped;  // For an FP8 `GroupedProduct` with few options: whether rows take the M side of wgmma
};

// The factors of `x[gather] @ w[group]`.
struct Factors {
  Tensor x;
  Tensor gather;  // Optional. Needs the wide layout.
  Tensor w;
  Tensor second_w;  // Optional: the rest of `w`, along k, or the up half of a gated product
  bool transpose_w;
  Quantization quantization;  // For FP8 `x` and `w`, or INT4 `w`
  DType element;              // The type of every 16-bit array in the call
};

// `out = alpha * row_scale * (x[gather] @ w[group] + bias[group]) + beta * c`. All but `out` are optional.
//
// With `scatter`, row `i` goes to row `scatter[i]`. If the byte-per-row scratch `written` is there, the indices are
// unique. Otherwise rows are added atomically, and `out` is float32.
//
// An `out` of several matrices splits k evenly among them, for the caller to add up.
struct GroupedProduct {
  Schedule schedule;
  Factors factors;
  Tensor row_scale, bias, alpha, c, beta, scatter, written;
  Tensor out;
};

// `out = activation(pre)` for `pre = x[gather] @ w[group] + bias[group]`. A gated `pre` is twice as wide as `out`,
// gate half first. The halves of its weights and bias lie side by side likewise, unless the second ones are given.
struct ActivatedProduct {
  Schedule schedule;
  Factors factors;
  Tensor bias, second_bias;  // Optional
  Activation activation;
  bool gated;
  Tensor out;
  Tensor pre;  // Optional
};

// Takes `d = x[gather] @ w[group]`, the gradient of `row_scale * activation(pre)`, back to `d_pre`. Also writes that
// scaled activation, and `row_dots`, `[parts, rows]`, whose parts sum to the gradient of `row_scale`.
struct ActivationGradient {
  Schedule schedule;
  Factors factors;
  Tensor pre, row_scale;
  Activation activation;
  bool gated;
  Tensor d_pre, scaled_activation, row_dots;
};

// `out[group] = alpha * a[a_index].T @ b[b_index]` over each group's rows, on `b`'s columns from `first_b_column`.
struct WeightGradient {
  Schedule schedule;
  Tensor a, b;
  Tensor a_index, b_index, alpha;  // Optional
  int first_b_column;
  Tensor out;
};

// On Hopper. Every matrix's row length is a multiple of 8, or 16 in FP8.
namespace persistent {

void launch(Stream stream, const GroupedProduct& problem);
void launch(Stream stream, const ActivatedProduct& problem);
void launch(Stream stream, const ActivationGradient& problem);
void launch(Stream stream, const WeightGradient& problem);

}  // namespace persistent
}  // namespace jax_cutlass
