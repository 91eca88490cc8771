// Finds a variant's kernel and launches it. Files in instances/ instantiate this.
#pragma once

#include "kernels/mma/scaled_operands.cuh"
#include "kernels/streamer/kernel.cuh"

namespace jax_cutlass::streamer {

template <class Element, class Shape>
void launch_variant(Stream stream, const typename Shape::Params& params, int blocks) {
  using Operands = OperandsOf<Element, Shape>;
  using Loop = Mainloop<Shape, Operands>;
  constexpr int kSharedBytes = Loop::shared_bytes(Shape::kStages);
  static_assert(
      kSharedBytes + sizeof(Epilogue<Element, Shape::kTokens, Shape::kChannels, Shape::Recipe::kIsQuantized>) <=
          kMaxSharedBytes,
      "the ring does not fit in the shared memory of every supported GPU: take fewer or smaller stages");

  enqueue(stream, "launching the streamer", stream_weights<Element, Shape, Operands>,
          {.blocks = blocks,
           .threads = Shape::kThreads,
           .shared_bytes = Loop::shared_bytes(params.steps),
           .max_shared_bytes = kSharedBytes,
           .cluster_size = params.split.divisor,
           .waits = true},
          params);
}

template <class Element, class R>
void launch_kernels(Stream stream, const Params& params, const Variant& variant, int blocks) {
  for_each_variant<kVariants>([&]<Variant V>() {
    if constexpr (V.recipe == R::kRecipe) {
      if (variant == V) launch_variant<Element, Shape<V, R>>(stream, params, blocks);
    }
  });
}

}  // namespace jax_cutlass::streamer
