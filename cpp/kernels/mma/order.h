// Names the orders of the factors for which the streamer and the tiled kernels compile their `mma.sync` main loops.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::mma {

constexpr int kMaxSharedBytes = 99 * 1024;  // A block may have this much on sm_86 and sm_89.

enum class Order {
  kKN,     // The weights are `[k, n]`.
  kNK,     // The weights are `[n, k]`, as all quantized ones are.
  kOuter,  // The rows of both factors run along k, as a weight gradient's do.
};

inline Order order_of(const Product& product) { return product.transpose_w ? Order::kNK : Order::kKN; }

}  // namespace jax_cutlass::mma
