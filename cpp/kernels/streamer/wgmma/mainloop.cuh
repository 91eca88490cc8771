// States the interface of the wgmma streamer's main loops, and picks a recipe's.
#pragma once

#include <concepts>

#include "kernels/streamer/wgmma/fp8.cuh"
#include "kernels/streamer/wgmma/w4a8.cuh"

namespace jax_cutlass::streamer {

template <class Loop>
concept IsWgmmaMainloop =
    requires(const Loop& loop, const Product& product, const Params& p, const Job& job, int step, uint8_t* stage,
             Barrier& barrier, RingCursor<Loop::kStageBytes>& ring, float* accumulators) {
      // The host describes the weights to TMA. A stage starts with the rows of x, which `Tokens` loads.
      Loop(product, p);
      typename Loop::Tokens;

      // One producer thread prefetches the descriptors, and loads `box_bytes` of weights at each step.
      loop.prefetch(p);
      { loop.box_bytes(p) } -> std::same_as<int>;
      loop.load_boxes(p, job.tile, step, stage, barrier);

      // If `kCopiesScales`, the copying warps bring each step's scales by `cp.async`.
      bool{Loop::kCopiesScales};
      { typename Loop::ScaleCopy(p, job.tile, step).copy_next(ptx::shared_address(stage)) };

      // The consumers add the job's steps to their accumulators, and release each stage.
      loop.template multiply<BFloat16>(p, job, ring, accumulators);
    };

template <class Shape>
using MainloopOf =
    std::conditional_t<Shape::Recipe::kScaling == Scaling::kGroups,
                       std::conditional_t<Shape::Recipe::kRecipe == kW4A8, StreamedW4A8<Shape>, StreamedNibbles<Shape>>,
                       StreamedFp8<Shape>>;

}  // namespace jax_cutlass::streamer
