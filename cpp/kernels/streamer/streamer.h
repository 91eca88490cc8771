// The small-M products, which stream each weight once at the speed of memory. They take any k and n above 0.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::streamer {

// How the work is dealt out. `schedule.cuh` draws the partitions.
struct Plan {
  int tokens, channels, depth;  // These name a row of `kVariants`,
  bool wgmma;                   // or with this of `kWgmmaVariants`.
  int split;                    // Split-K: the blocks of a cluster that share each tile. Above 1 it needs Hopper.
  Tensor partials;              // Stream-K, if present: float32 scratch, [blocks, 2, tokens * channels].

  // In place of sizes, for up to 32 unsorted rows: each is a tile of its own. One that names no group is not written.
  // A gather then means that they all read the only row of x, whatever it holds.
  Tensor row_groups;
};

// An atomic scatter adds to `c`, which must be float32 and takes no `beta`.
void launch(Stream stream, const Plan& plan, const Product& product);

}  // namespace jax_cutlass::streamer
