// A product, as the two families that need only Ampere's instructions take it: the streamer and the tiled kernels.
#pragma once

#include <optional>

#include "kernels/formats/format.h"

namespace jax_cutlass::mma {

constexpr int kMaxSharedBytes = 99 * 1024;  // What a block may have on sm_86 and sm_89

enum class Pairing {
  kKN,  // 16-bit weights, in either order
  kNK,
  kFp8,        // FP8 weights against 16-bit tokens
  kFp8Both,    // Both in FP8, and widened to float16
  kFp8Native,  // Both in FP8, on Ada's tensor cores
  kInt4,
  kOuter,  // A weight gradient: both factors are 16-bit, and their rows run along k.
};

// `out = alpha * row_scale * (x[gather] @ w[group] + bias[group]) + beta * c`, or an activation of the bracket.
// All but `x`, `w` and `out` are optional. Without `group_sizes` the groups are equal.
struct Product {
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

}  // namespace jax_cutlass::mma
