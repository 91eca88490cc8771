// The streamer is the small-M grouped GEMM, which streams each weight once at the speed of memory. It takes any k and n
// above 0.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::streamer {

// A plan says how the work is dealt out. schedule.cuh draws the partitions.
struct Plan {
  int tokens, channels, depth;  // With the product's recipe, these name a row of `kVariants`.
  bool wgmma;                   // If so, they name a row of `kWgmmaVariants` instead.
  int split;                    // So many blocks of a cluster share each tile by split-K. Above 1 it needs Hopper.
  Tensor partials;              // This float32 scratch, [blocks, 2, tokens * channels], turns stream-K on.

  // This may stand in place of sizes, for up to 32 unsorted rows, each of which is then a tile of its own. A row that
  // names no group may be left unwritten. A gather then means that all rows read the only row of x, whatever it holds.
  Tensor row_groups;

  // A shared expert may be one more group, stored as the others are but apart from them. Its rows are the last
  // `shared_rows` of the result. With a gather they are all the rows of x, and otherwise they are the last of x too.
  Factor shared_w, shared_w_up;
  int shared_rows;

  // Unless this is 0, the launch ahead makes the columns before it, and this one makes the rest beside that.
  int first_column = 0;
};

// An atomic scatter adds to `c`, which must be float32 and takes no `beta`.
void launch(Stream stream, const Plan& plan, const Product& product);

}  // namespace jax_cutlass::streamer
