// Finds a variant's kernel and launches it. Each element type instantiates this in a file of its own.
#pragma once

#include <utility>

#include "kernels/mma/scaled_operands.cuh"
#include "kernels/streamer/kernel.cuh"
#include "kernels/streamer/launch_clusters.cuh"

namespace jax_cutlass::streamer {

template <class Element, Variant V>
void launch_variant(Stream stream, const Params& params, int blocks) {
  using Operands = OperandsOf<Element, Shape<V>>;
  using Loop = Mainloop<Shape<V>, Operands>;
  constexpr int kSharedBytes = Loop::shared_bytes(V.stages);
  static_assert(kSharedBytes + sizeof(Epilogue<Element, V.tokens, V.channels>) <= kMaxSharedBytes,
                "the ring does not fit in the shared memory of every supported GPU: take fewer or smaller stages");

  launch_clusters(stream, stream_weights<Element, Shape<V>, Operands>,
                  {blocks, params.split.divisor, V.threads(), Loop::shared_bytes(params.steps), kSharedBytes}, params);
}

template <class Element>
void launch_kernels(Stream stream, const Params& params, const Variant& variant, int blocks) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    ((variant == kVariants[Index] ? launch_variant<Element, kVariants[Index]>(stream, params, blocks) : void()), ...);
  }(std::make_index_sequence<std::size(kVariants)>());
}

}  // namespace jax_cutlass::streamer
