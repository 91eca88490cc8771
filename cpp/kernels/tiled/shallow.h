// The shallow kernel makes the rows of an ordered scatter where k is short, while their targets are sorted beside it.
#pragma once

#include "kernels/product.h"
#include "kernels/routing/sort_rows.h"

namespace jax_cutlass::shallow {

struct Plan {
  Tensor edges;  // This is scratch, as in the tiled kernels' plan.
  SortRows sort;
};

// The factors have 16 bits, and `w` is `[groups, k, n]`. Both k and n are multiples of 8.
void launch(Stream stream, const Plan& plan, const Product& product);

}  // namespace jax_cutlass::shallow
