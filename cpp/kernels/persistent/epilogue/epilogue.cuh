// States the interface of an epilogue of the persistent kernel.
#pragma once

#include <concepts>

#include "kernels/persistent/epilogue/deferred_store.cuh"

namespace jax_cutlass::persistent {

// With `kHasInput`, a tensor follows some tiles' operands through the ring of stages.
template <class Epilogue>
concept HasInput = requires(const Epilogue& epilogue, const WideTile& tile, StageWriter& stages) {
  { epilogue.has_input() && epilogue.reads_input(tile) } -> std::same_as<bool>;
  epilogue.input.load(tile, stages);
};

// This names what an epilogue's `finish_later` returns.
template <class Epilogue, class Element, TileLayout kLayout>
struct Deferral {
  using Store = DeferredStore<Element, kLayout>;
};

template <class Epilogue, class ForTile = typename Epilogue::template ForTile<BFloat16, TileLayout::kWide>>
concept IsEpilogue = requires(const Epilogue& epilogue, ForTile for_tile, const WideTile& tile, int consumer,
                              Accumulators& accumulators, bool has_input, ConsumerContext& context) {
  // A consumer that has none of the tile's columns skips the main loop.
  { epilogue.is_idle(tile, consumer) } -> std::same_as<bool>;

  // A consumer makes a `ForTile` before the main loop, which hides its loads, unless that `FillsRegisters`.
  ForTile(epilogue, tile, consumer);
  for_tile.finish(tile, accumulators, has_input, context);

  requires Epilogue::kHasInput == HasInput<Epilogue>;

  // With `kDefersStores`, `finish_later` may leave the results to a deferred store.
  requires Epilogue::kDefersStores == requires { for_tile.finish_later(tile, accumulators, has_input, context); };
};

}  // namespace jax_cutlass::persistent
