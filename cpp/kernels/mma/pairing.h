// What the two families that need only Ampere's instructions, the streamer and the tiled kernels, compile loops for.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::mma {

constexpr int kMaxSharedBytes = 99 * 1024;  // What a block may have on sm_86 and sm_89

// The formats of both factors, and their order in memory.
enum class Pairing {
  kKN,  // 16-bit weights, in either order
  kNK,
  kFp8,        // FP8 weights against 16-bit tokens
  kFp8Both,    // Both in FP8, and widened to float16
  kFp8Native,  // Both in FP8, on Ada's tensor cores
  kInt4,
  kOuter,  // A weight gradient: both factors are 16-bit, and their rows run along k.
};

Pairing pairing_of(const Product& product);

}  // namespace jax_cutlass::mma
