// Dequantizes packed weights, for the product that sums over their other axis.
#pragma once

#include "kernels/formats/format.h"

namespace jax_cutlass {

// `out` is 16-bit `[groups, n, k]`, where k is a multiple of 8. Each weight is rounded once.
struct Dequantize {
  Factor w;
  Tensor out;
};

void launch(Stream stream, const Dequantize& problem);

}  // namespace jax_cutlass
