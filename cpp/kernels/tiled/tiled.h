// The tiled kernels are grouped GEMMs on `mma.sync` and `cp.async`. They run all large products on Ampere and Ada, and
// on Hopper those with tiny groups or with rows that TMA cannot address. 16-bit rows may have any length.
#pragma once

#include <vector>

#include "kernels/mma/order.h"

namespace jax_cutlass::tiled {

struct Plan {
  int tokens, channels, vector;  // With the product's recipe, these name a row of `kVariants`.
  bool native_fp8;
  bool on_hopper;  // If so, an atomic scatter may use Hopper's vector atomics.
  Tensor edges;    // This is int32 scratch, `[2, len(group_sizes) + 2]`.
  Tensor written;  // A unique scatter needs this scratch, a byte for each row of the result.
};

void launch(Stream stream, const Plan& plan, const Product& product);
void launch(Stream stream, const Plan& plan, const WeightGradient& gradient);

// `out[i] = x[i] @ w[i]`, each with its own sizes. At most one factor is stored transposed.
struct MultiProduct {
  std::vector<Tensor> x, w, out;
  bool transpose_x, transpose_w;
};

void launch(Stream stream, const MultiProduct& problems);

}  // namespace jax_cutlass::tiled
