// The persistent kernel is Hopper's large grouped GEMM. Every matrix's row length is a multiple of 8, or 16 in FP8.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::persistent {

// A layout says how a cluster of two blocks shares its 256 x 256 tile of the output.
enum class TileLayout : int {
  kTall,  // Each block takes all the rows and half the columns.
  kWide,  // Each block takes half the rows and all the columns. A gather and an activation need this.
};

struct Plan {
  TileLayout layout;
  bool unswapped;  // If so, FP8 with few options runs without swap-AB: the rows take the M side of wgmma.
  int lead;        // With 16-bit weights, one consumer ends a tile so many steps before the other. See `Stagger`.
  // So many clusters' multiprocessors are left to the call's next launch, which may start at once.
  int reserved_clusters;
  bool early_release;  // If so, a 16-bit consumer ends each step and releases its stage before it waits for the next.
  Tensor counter;      // With this optional int32 scratch, clusters claim tiles as they go instead of taking turns.
  Tensor written;      // A unique scatter needs this scratch, a byte for each row of the result.
  int left_columns;    // So many last columns, which are less than a tile, are left to another launch.
};

void launch(Stream stream, const Plan& plan, const Product& product);
void launch(Stream stream, const Plan& plan, const WeightGradient& gradient);

}  // namespace jax_cutlass::persistent
