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
  kNibbles,    // 4-bit weights of any format
  kOuter,      // A weight gradient: both factors are 16-bit, and their rows run along k.
};

constexpr bool is_16_bit(Pairing pairing) {
  return pairing == Pairing::kKN || pairing == Pairing::kNK || pairing == Pairing::kOuter;
}

Pairing pairing_of(const Product& product);

}  // namespace jax_cutlass::mma
