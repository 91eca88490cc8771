// Finds a wgmma variant's kernel, sizes its grid and its ring, and launches it. Files in instances/ instantiate this.
#pragma once

#include <algorithm>
#include <random>

#include "kernels/common/contract.h"
#include "kernels/streamer/streamer.h"
#include "kernels/streamer/wgmma/kernel.cuh"

namespace jax_cutlass::streamer {

constexpr int kMultiprocessorBytes = 228 * 1024;

inline uint64_t random_mark() {
  static const uint64_t mark = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>()(entropy);
  }();
  return mark;
}

template <class Element, class Shape>
void launch_wgmma_variant(Stream stream, const Plan& plan, const Product& product, typename Shape::Params p) {
  using Weights = typename WgmmaParams<Shape>::Weights;
  p.shortest_run = LastWave<Shape>::shortest_run(p.steps);
  // The ring cannot have the static variables' bytes, nor those that CUDA keeps of a block's share.
  constexpr int kStaticBytes =
      sizeof(RingBarriers) + sizeof(Jobs) + sizeof(TileTerms<Element, Shape::kTokens, Shape::kChannels, true>);
  constexpr int kOtherBytes = 1024 + std::max(3, ceil_div(kStaticBytes, kStageAlignment)) * kStageAlignment;
  const int multiprocessors = device_facts(stream.device).multiprocessors;
  // Clusters of more than two cannot use every multiprocessor.
  const int usable = p.split.divisor > 2 ? multiprocessors * 4 / 5 : multiprocessors;
  const int resident = std::min(Shape::kResidentBlocks, ceil_div(p.tile_blocks, usable));
  const bool persists = Shape::kIsPersistent && p.split.divisor == 1 && !p.partials;
  require(Shape::kIsPersistent || !p.partials, "this variant has no stream-K");
  require(Shape::kTakesLastStrips || !p.first_strip, "this variant cannot take the last strips alone");
  const int multiplying = persists ? std::min(p.tile_blocks, resident * multiprocessors) : p.tile_blocks;
  // A few tiles may leave many rows to fill.
  const int filling = p.may_miss_rows ? std::min(ceil_div(p.out_rows, Shape::kThreads / 32), usable) : 0;
  const int blocks = std::max(multiplying, filling / p.split.divisor * p.split.divisor);

  // The ring takes all of a block's share, which also keeps a few blocks from crowding onto one multiprocessor.
  const int bytes = (kMultiprocessorBytes / resident - kOtherBytes) / kStageAlignment * kStageAlignment;
  const int ring_bytes = bytes - (takes_one_tile<Shape>(p) ? 0 : Shape::kAccumulatorBytes);
  const auto weights = [&]() -> decltype(WgmmaParams<Shape>::weights) {
    if constexpr (kHasShared<Shape>) {
      return {Weights(product, p), Weights(shared_product(plan, product), p)};
    } else {
      return {Weights(product, p)};
    }
  };
  const WgmmaParams<Shape> params{.x_boxes = copies_tokens(p) ? CUtensorMap{}
                                                              : make_tensor_map(sm90::MatrixView::of(product.x.values),
                                                                                box_rows(p, Shape::kTokens)),
                                  .weights = weights(),
                                  .p = p,
                                  .stages = std::min(ring_bytes / Weights::kStageBytes, kMaxStages),
                                  .copies_tokens = copies_tokens(p),
                                  .writes_directly = DirectWriter<Element, Shape>::takes(p),
                                  .mark = random_mark()};
  enqueue(stream, "launching the streamer", stream_with_wgmma<Element, Shape>,
          {.blocks = blocks,
           .threads = Shape::kBlockThreads,
           .shared_bytes = bytes,
           .max_shared_bytes = kMultiprocessorBytes - kOtherBytes,
           .cluster_size = p.split.divisor,
           .waits = true},
          params);
}

template <class R>
void launch_with_wgmma(Stream stream, const Plan& plan, const Product& product, const Params& params) {
  require(has_aligned_rows(product, params), "the wgmma streamer needs rows of whole 16 bytes");
  bool found = false;
  for_each_variant<kWgmmaVariants>([&]<WgmmaVariant V>() {
    if constexpr (V.recipe == R::kRecipe && (V.has_fp4_in_float16 || !kIsInFloat16<typename R::Codec>)) {
      if (V.tokens == plan.tokens && V.channels == plan.channels && V.depth == plan.depth) {
        if constexpr (kIsInFloat16<typename R::Codec>) {
          launch_wgmma_variant<Float16, WgmmaShape<V, R>>(stream, plan, product, params);
        } else {
          with_element<R::Codec::kNeedsBFloat16>(product.element, [&]<class Element>(Element) {
            launch_wgmma_variant<Element, WgmmaShape<V, R>>(stream, plan, product, params);
          });
        }
        found = true;
      }
    }
  });
  require(found, "the streamer has no wgmma variant with this tile for these operands");
}

}  // namespace jax_cutlass::streamer
