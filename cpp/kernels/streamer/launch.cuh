// Finds a variant's kernel and launches it. Files in instances/ instantiate this.
#pragma once

#include <utility>

#include "kernels/mma/scaled_operands.cuh"
#include "kernels/streamer/kernel.cuh"

namespace jax_cutlass::streamer {

template <class Element, class R, Variant V>
void launch_variant(Stream stream, const Params& params, int blocks) {
  using Operands = OperandsOf<Element, Shape<V, R>>;
  using Loop = Mainloop<Shape<V, R>, Operands>;
  constexpr int kSharedBytes = Loop::shared_bytes(V.stages);
  static_assert(kSharedBytes + sizeof(Epilogue<Element, V.tokens, V.channels, R::kIsQuantized>) <= kMaxSharedBytes,
                "the ring does not fit in the shared memory of every supported GPU: take fewer or smaller stages");

  enqueue(stream, "launching the streamer", stream_weights<Element, Shape<V, R>, Operands>,
          {.blocks = blocks,
           .threads = V.threads(),
           .shared_bytes = Loop::shared_bytes(params.steps),
           .max_shared_bytes = kSharedBytes,
           .cluster_size = params.split.divisor,
           .waits = true},
          params);
}

template <class Element, class R>
void launch_kernels(Stream stream, const Params& params, const Variant& variant, int blocks) {
  const auto attempt = [&]<Variant V>() {
    if constexpr (V.recipe == R::kRecipe) {
      if (variant == V) launch_variant<Element, R, V>(stream, params, blocks);
    }
  };
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    (attempt.template operator()<kVariants[Index]>(), ...);
  }(std::make_index_sequence<std::size(kVariants)>());
}

}  // namespace jax_cutlass::streamer
