// Hopper's large kernel. Every matrix's row length is a multiple of 8, or 16 in FP8.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::persistent {

// How a cluster of two blocks shares its 256 x 256 tile of the output.
enum class TileLayout : int {
  kTall,  // Each block takes all the rows and half the columns.
  kWide,  // Each block takes half the rows and all the columns. A gather and an activation need this.
};

struct Plan {
  TileLayout layout;
  bool unswapped;         // For FP8 with few options: whether rows take the M side of wgmma
  int lead;               // For 16-bit weights: the steps by which one consumer ends a tile before the other
  int reserved_clusters;  // The clusters whose multiprocessors are left to the call's next launch, which may start at
                          // once
  bool early_release;     // For 16-bit weights: whether a consumer ends each step before it waits for the next
  Tensor counter;         // Optional int32 scratch. With it, clusters claim tiles as they go instead of taking turns.
  Tensor written;         // For a unique scatter: scratch of a byte for each row of the result
};

void launch(Stream stream, const Plan& plan, const Product& product);
void launch(Stream stream, const Plan& plan, const WeightGradient& gradient);

}  // namespace jax_cutlass::persistent
