// Describes a grouped GEMM and its weight gradient, as every family of kernels takes them.
#pragma once

#include <optional>

#include "kernels/formats/recipes.h"

namespace jax_cutlass {

// activation.cuh knows the functions, and what they make of the parameters.
struct Activation {
  static constexpr int kMaxParameters = 3;

  std::string_view function;
  bool gated;
  float parameters[kMaxParameters];
};

// `out = alpha * row_scale * (x[gather] @ w[group] + bias[group]) + beta * c`. All but `x`, `w` and `out` are optional.
// Indices and sizes are int32, and scales float32. `bias`, `c` and `out` are float32 or `element`.
struct Product {
  DType element;  // Float factors have this type, as has every 16-bit array but a factor's scales.
  Factor x;       // `[rows, k]`
  Factor w;       // `[groups, k, n]`, or `[groups, n, k]` with `transpose_w`
  // If this is given, `w` has the first half of k, and this the second. FP8 `x` pads each to whole blocks.
  Factor w_rest;
  bool transpose_w;
  Tensor group_sizes, group_offset;  // Without sizes the groups are equal, which only the streamer takes.
  Tensor gather, row_scale;          // `[work rows]`
  Tensor bias;                       // `[groups, n]`
  Tensor alpha, beta, c;

  // Work row `i` goes to row `scatter[i]`. The indices are unique, unless `atomic` adds rows to a float32 `out`.
  Tensor scatter;
  bool atomic;

  // With an activation, `out` is the activation of the bracket above, and `pre` keeps the bracket. If it is gated,
  // `pre` is twice as wide as `out`, gate half first. So are `w` and `bias`, unless the up halves are given apart.
  // For the persistent kernel, `pre` may be the only result.
  std::optional<Activation> activation;
  Factor w_up;
  Tensor bias_up, pre;

  // With these, `pre` is an operand, and `x[gather] @ w[group]` is the gradient of `row_scale * activation(pre)`. That
  // scaled activation goes to `out`. The parts of the float32 `row_dots`, `[parts, work rows]`, sum to the gradient of
  // `row_scale`.
  Tensor d_pre, row_dots;

  Tensor out;  // `[rows, n]`. Several such matrices split k evenly among them, for the caller to add up.

  // With `scales`, an activation quantizes what the next product multiplies to FP8 tokens: `out` itself, or a copy of
  // `d_pre` whose halves are padded to whole blocks. Only the persistent kernel does this, for FP8 weights.
  Tensor scales, quantized_d_pre;

  // If this is set, nobody reads the results' rows that are in no group, so a kernel need not fill them.
  bool skips_tail;

  // An adapter adds `update_rows @ update_factor[group]` to `x[gather] @ w[group]`. They are `[work rows, depth]` and
  // `[groups, depth, n]`, with any halves side by side. Only the persistent kernel takes them.
  Tensor update_rows, update_factor;

  // If this is set, wgmma kernels scale INT4 weights and never their sums, so that every tile shape rounds alike.
  bool scales_weights;

  Recipe recipe() const {
    return with_recipe(x, w, []<class R>(R) { return R::kRecipe; });
  }

  int num_groups() const { return w.values.matrices(); }
  int work_rows() const { return gather ? gather.size() : x.values.rows(); }
  int columns() const { return out ? out.columns() : pre.columns() / (has_halves() ? 2 : 1); }

  // These tell whether the weights have a gate half and an up half, and whether those lie side by side in `w`.
  bool has_halves() const { return activation && activation->gated && !d_pre; }
  bool has_joined_halves() const { return has_halves() && !w_up; }

  // Returns the up half, or else the rest along k.
  const Factor& second_w() const { return w_up ? w_up : w_rest; }

  // These return the weight that has the up half, or else all the channels, and the first of those channels.
  const Factor& up_w() const { return w_up ? w_up : w; }
  int first_up_channel() const { return has_joined_halves() ? columns() : 0; }

  // Returns the up half of the bias, wherever it lies, or all of a bias that has no halves.
  Tensor second_bias() const;

  // Returns the FP8 result that `scales` belong to, if there is one.
  Factor quantized_output() const;

  // Throws unless the buffers have these dtypes and shapes.
  void check() const;
};

// Calls `function` with a value of the product's recipe type.
template <class Function>
void with_recipe(const Product& product, Function function) {
  with_recipe(product.x, product.w, function);
}

// This is `out[group] = alpha * a[a_index].T @ b[b_index] + beta * c[group]` over each group's rows. It takes as many
// columns of `a` and `b` as it needs, from the first ones given. They share a float type, which `out` has too unless
// it is float32.
struct WeightGradient {
  Tensor a, b, group_sizes;
  Tensor group_offset, a_index, b_index, alpha;  // These are optional.
  int first_a_column, first_b_column;
  Tensor out;
  Tensor c, beta;  // These are optional, and need a float32 `out`. It may be the same buffer as `c`.

  int num_groups() const { return out.matrices(); }
  int work_rows() const { return a_index ? a_index.size() : a.rows(); }

  void check() const;
};

}  // namespace jax_cutlass
