// Does a block's work on one tile, from the first load to the last store.
#pragma once

#include "kernels/arch/launch.h"
#include "kernels/mma/scaled_operands.cuh"
#include "kernels/tiled/epilogue.cuh"
#include "kernels/tiled/outer_operands.cuh"

namespace jax_cutlass::tiled {

template <class Element, class Shape>
struct TileWork {
  using Operands =
      std::conditional_t<Shape::kOrder == Order::kOuter, OuterOperands<Element, Shape>, OperandsOf<Element, Shape>>;
  using Terms = typename Epilogue<Element, Shape>::Terms;

  // The accumulators take the ring's place once it has drained.
  static constexpr int kSharedBytes =
      cute::max(Shape::kStages * Operands::kStageBytes, Epilogue<Element, Shape>::kSharedBytes);
  static_assert(kSharedBytes + sizeof(Terms) + 128 <= kMaxSharedBytes,
                "the ring does not fit in the shared memory of every supported GPU: take fewer or smaller stages");

  Terms& terms;
  char* shared;

  CUTLASS_DEVICE void product(const ProductParams& p, const Tile& tile) const {
    // 1. Fetch the epilogue's terms.
    terms.template prepare<Shape::kWaits>(p, tile, Shape::kChannels, Shape::kThreads, tile.group >= 0);

    // 2. Run the main loop, once for each weight along k. Rows in no group skip it.
    Accumulators<Shape> accumulators = {};
    const int steps = ceil_div(p.k, Shape::kDepth);
    if constexpr (!Shape::Recipe::kIsQuantized) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int part = 0; tile.group >= 0 && part < 1 + bool(p.second_w); ++part) {
        Params own = p;
        own.x = static_cast<const Element*>(p.x) + part * p.k;
        own.w = part ? p.second_w : p.w;
        Ring<Shape, Operands>(shared, 0, steps, own, tile).start().multiply_slices(tile.rows, accumulators);
      }
    } else if (tile.group >= 0) {
      Ring<Shape, Operands>(shared, 0, steps, p, tile)
          .start()
          .multiply_stages(tile.rows - Shape::warp_token(), accumulators);
    }

    // 3. Run the epilogue.
    Epilogue<Element, Shape>(p, tile, terms, shared).write(accumulators);
  }

  // Sums over the work rows `[rows.x, rows.y)`. With none the product is 0, whatever alpha is.
  CUTLASS_DEVICE void outer_product(const OuterProduct& product, const Tile& tile, int2 rows) const {
    ProductParams p{};  // What stays 0 here leaves no code.
    p.n = product.b.columns;
    p.x_rows = p.out_rows = product.a.columns;
    p.alpha = product.alpha;
    p.out = product.out;
    p.c.data = product.c;
    p.c.is_float32 = true;
    p.beta = product.beta;
    if (beta_of(p) != 0) prefetch_c(product, tile);
    terms.template prepare<Shape::kWaits>(p, tile, Shape::kChannels, Shape::kThreads, rows.x < rows.y);
    Accumulators<Shape> accumulators = {};
    Ring<Shape, Operands>(shared, 0, ceil_div(rows.y - rows.x, Shape::kDepth), product, tile, rows)
        .start()
        .multiply_slices(tile.rows, accumulators);
    Epilogue<Element, Shape>(p, tile, terms, shared).write(accumulators);
  }

  // Brings the tile's part of `c` to L2 during the main loop, since the epilogue waits for one row after another.
  static CUTLASS_DEVICE void prefetch_c(const OuterProduct& product, const Tile& tile) {
    constexpr int kLine = 32, kLinesPerRow = (Shape::kChannels + kLine - 1) / kLine;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x; i < tile.rows * kLinesPerRow; i += Shape::kThreads) {
      const int64_t row = tile.first_row + i / kLinesPerRow;
      const int column = tile.strip * Shape::kChannels + i % kLinesPerRow * kLine;
      if (column < product.b.columns) ptx::prefetch(product.c + row * product.b.columns + column);
    }
  }
};

// Returns tile `id` of an output that has `rows` rows.
template <class Shape>
CUTLASS_DEVICE Tile dense_tile(unsigned id, int rows, int strips) {
  const TileIndex index = rasterize(id, ceil_div(rows, Shape::kTokens), strips);
  return {0, index.row * Shape::kTokens, min(Shape::kTokens, rows - index.row * Shape::kTokens), index.column};
}

template <class Kernel, class Arguments>
void launch_blocks(Stream stream, Kernel kernel, int blocks, int threads, int shared_bytes,
                   const Arguments& arguments) {
  enqueue(stream, "launching a tiled kernel", kernel,
          {.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes, .max_shared_bytes = shared_bytes},
          arguments);
}

}  // namespace jax_cutlass::tiled
