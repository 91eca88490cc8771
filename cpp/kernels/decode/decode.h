// Declares the kernel that runs a block's experts for the fewest tokens, with no launch to choose, sort or combine.
#pragma once

#include "kernels/product.h"
#include "kernels/routing/routing.h"

namespace jax_cutlass::decode {

// These are one product's weights, as in a `Product`, for the routed experts or for the shared one.
struct Weights {
  Factor w, w_up;
  bool transpose_w;
  Tensor bias, bias_up;
  int inner;  // This is the width of the experts' activation.
};

// With an activation this is the up projection, from `[tokens, h]` to the hidden rows. Without one it is the down
// projection, from those to `out = residual + sum of gates * experts`, which is `[tokens, h]` again.
//
// A tile is an expert with up to `tile_tokens` of its tokens. The hidden rows have room for that many in each of as
// many tiles as there can be, and are as wide as the wider kind of expert.
struct Problem {
  BlockChoice choice;
  Tensor x;
  Weights routed, shared;  // The second is optional.
  std::optional<Activation> activation;
  Tensor residual;  // This is optional.
  Tensor out;

  int tile_tokens;
  // A block takes this much shared memory, and this many warps unless fewer must do so that each has two stages.
  int warps, shared_bytes;
};

void launch(Stream stream, const Problem& problem);

}  // namespace jax_cutlass::decode
