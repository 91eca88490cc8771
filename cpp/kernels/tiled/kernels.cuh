// Defines the tiled kernels of the grouped GEMM and of its weight gradient, and launches their variants.
#pragma once

#include <utility>

#include "kernels/arch/device.h"
#include "kernels/tiled/tile.cuh"

namespace jax_cutlass::tiled {

// Brings to L2 the start of what the tile after `tile` is likely to read.
CUTLASS_DEVICE void prefetch_next(const Params& p, const Tile& tile) {
  const int word = 64 * threadIdx.x, row = tile.first_row + tile.rows + threadIdx.x;
  if (word < p.w_stride && tile.group + 1 < p.groups.num_local) {
    ptx::prefetch(static_cast<const uint16_t*>(p.w) + (tile.group + 1) * p.w_stride + word);
  }
  if (threadIdx.x >= 32 || row >= p.groups.rows) return;
  if (p.gather) ptx::prefetch(p.gather + row);
  if (p.scatter) ptx::prefetch(p.scatter + row);
  if (p.row_scale) ptx::prefetch(p.row_scale + row);
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    product_kernel(const __grid_constant__ ProductParams p) {
  using Work = TileWork<Element, Shape>;
  extern __shared__ __align__(128) char ring[];
  __shared__ typename Work::Terms terms;
  // A block's tiles are neighbours, so that each is quick to find from the last.
  int entry = -1;
  const unsigned count = p.edges.count_tiles(p.strips), run = is_tiny(Shape::kTokens) ? ceil_div(count, gridDim.x) : 1;
  for (unsigned id = blockIdx.x * run; id < min(count, (blockIdx.x + 1) * run); ++id) {
    const Tile tile = p.edges.find_tile(id, p.strips, Shape::kTokens, entry);
    if (is_tiny(Shape::kTokens)) prefetch_next(p, tile);
    Work{terms, ring}.product(p, tile);
    if (!is_tiny(Shape::kTokens)) return;
  }
}

template <class Element, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    gradient_kernel(const __grid_constant__ GradientParams p) {
  using Work = TileWork<Element, Shape>;
  extern __shared__ __align__(128) char ring[];
  __shared__ typename Work::Terms terms;
  const unsigned per_group = p.row_tiles * p.strips;
  for (unsigned id = blockIdx.x; id < per_group * p.edges.groups.num_local; id += gridDim.x) {
    const int group = id / per_group;
    OuterProduct own = p.product;
    const int64_t first = int64_t{group} * own.a.columns * own.b.columns;
    own.out.data = static_cast<char*>(own.out.data) + first * (own.out.is_float32 ? 4 : 2);
    if (own.c) own.c += first;
    Work{terms, ring}.outer_product(own, dense_tile<Shape>(id % per_group, own.a.columns, p.strips),
                                    p.edges.rows_of(group));
    if (!is_tiny(Shape::kTokens)) return;
  }
}

// Calls `function` with the `Shape` that `plan` names.
template <class R, Order O, bool kNativeFp8 = false, class Function>
void with_shape(const Plan& plan, Function function) {
  auto attempt = [&]<Variant V>() {
    if constexpr (V.is_quantized == R::kIsQuantized && V.is_tf32 == (R::kRecipe == kTf32) &&
                  V.is_compressed == (R::kRecipe == kW12A16)) {
      if (V.tokens == plan.tokens && V.channels == plan.channels && V.vector == plan.vector) {
        return function(Shape<R, O, V, kNativeFp8>{}), true;
      }
    }
    return false;
  };
  const bool found = [&]<size_t... Index>(std::index_sequence<Index...>) {
    return (attempt.template operator()<kVariants[Index]>() || ...);
  }(std::make_index_sequence<std::size(kVariants)>());
  require(found, "the tiled kernels have no variant with this tile for these operands");
}

template <class Element, class Shape>
void launch_shape(Stream stream, const ProductParams& params, int blocks) {
  const auto kernel = product_kernel<Element, Shape>;
  constexpr int kSharedBytes = TileWork<Element, Shape>::kSharedBytes;
  if (is_tiny(Shape::kTokens)) {  // These tiles are all as deep, so one wave of blocks shares them evenly.
    int resident;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, Shape::kThreads, kSharedBytes),
               "counting resident blocks");
    blocks = std::min(blocks, resident * device_facts(stream.device).multiprocessors);
  }
  launch_blocks(stream, kernel, blocks, Shape::kThreads, kSharedBytes, params);
}

template <class Element, class R, Order O, bool kNativeFp8>
void launch_product(Stream stream, const Plan& plan, const ProductParams& params, int blocks) {
  with_shape<R, O, kNativeFp8>(plan, [&]<class Shape>(Shape) { launch_shape<Element, Shape>(stream, params, blocks); });
}

template <class Element>
void launch_gradient(Stream stream, const Plan& plan, const GradientParams& params, int blocks) {
  using R = std::conditional_t<std::is_same_v<Element, float>, Tf32, W16A16>;
  with_shape<R, Order::kOuter>(plan, [&]<class Shape>(Shape) {
    launch_blocks(stream, gradient_kernel<Element, Shape>, blocks, Shape::kThreads,
                  TileWork<Element, Shape>::kSharedBytes, params);
  });
}

}  // namespace jax_cutlass::tiled
