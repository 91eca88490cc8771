// A warp makes a tile of its own, and loads its fragments straight from global memory. With so little of k there is
// nothing to pipeline, and it takes many warps at once to hide a tile's chain of dependent loads.

#include "kernels/tiled/shallow.h"

#include <climits>

#include "kernels/arch/launch.h"
#include "kernels/arch/ptx.cuh"
#include "kernels/epilogue_math.cuh"
#include "kernels/mma/operands.cuh"
#include "kernels/tiled/schedule.cuh"

namespace jax_cutlass::shallow {
namespace {

constexpr int kWarps = 4, kTokens = 32, kChannels = 64;

// Multiplies 16 rows by 32 columns. `sources` has this lane's two rows of x, or -1. MMA `j` takes every fourth column
// from `j` on, so a lane loads four adjacent columns of `w`, and ends with eight of each of its rows.
template <class Element>
CUTLASS_DEVICE void multiply(const mma::Params& p, const uint16_t* weights, int first_column, const int (&sources)[2],
                             float (&sums)[4][4]) {
  const int lane = threadIdx.x % 32, column = first_column + lane / 4 * 4;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = 0; first < p.k; first += 16) {
    uint32_t a[4] = {};
    uint2 lines[4] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int k = first + i / 2 * 8 + lane % 4 * 2;
      const uint16_t* x = static_cast<const uint16_t*>(p.x) + int64_t{sources[i % 2]} * p.k + k;
      const uint16_t* w = weights + ((k + i % 2) * p.n + column);
      if (k < p.k && column < p.n) lines[i] = *reinterpret_cast<const uint2*>(w);
      if (k < p.k && sources[i % 2] >= 0) a[i] = *reinterpret_cast<const uint32_t*>(x);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < 4; ++j) {
      const auto word = [&](int line) { return j < 2 ? lines[line].x : lines[line].y; };
      const uint32_t selector = j % 2 ? 0x7632 : 0x5410;
      const uint32_t b[2] = {__byte_perm(word(0), word(1), selector), __byte_perm(word(2), word(3), selector)};
      mma::mma_sync<Element>(sums[j], a, b);
    }
  }
}

template <class Element>
CUTLASS_DEVICE void store_eight(const FloatArray& out, int64_t index, const float (&values)[8]) {
  if (out.is_float32) {
    for (int i : {0, 4}) out.store4<Element>(index + i, {values[i], values[i + 1], values[i + 2], values[i + 3]});
    return;
  }
  const auto two = [&](int i) { return pack<Element>(values[i], values[i + 1]); };
  *reinterpret_cast<uint4*>(static_cast<Element*>(out.data) + index) = {two(0), two(2), two(4), two(6)};
}

template <class Element>
__global__ void __launch_bounds__(32 * kWarps, 8)
    shallow_kernel(const __grid_constant__ mma::Params p, const tiled::Edges edges, int strips) {
  // The tiles need nothing of the sort ahead. An extra block waits for it, so that what follows waits for both.
  if (blockIdx.x == gridDim.x - 1) return pdl_wait(false);
  const unsigned id = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (id >= edges.count_tiles<true>(strips)) return;
  int entry = -1;
  const mma::Tile tile = edges.find_tile<true>(id, strips, kTokens, entry);

  // What the steps below will read is asked for all at once.
  const uint16_t* weights = static_cast<const uint16_t*>(p.w) + tile.group * p.w_stride;
  const bool has_row = lane < tile.rows && tile.group >= 0;
  for (int line = lane / 4; line < p.k && tile.group >= 0; line += 8) {
    ptx::prefetch(weights + (line * p.n + min(tile.strip * kChannels + int(lane % 4) * 16, p.n - 1)));
  }
  const float own_scale = value_or(p.alpha, 1.f) * (has_row && p.row_scale ? p.row_scale[tile.first_row + lane] : 1.f);
  const int own_source = has_row ? mma::source_row(p, tile.first_row + lane) : -1;
  for (int k = 0; k < p.k && own_source >= 0; k += 16) {
    ptx::prefetch(static_cast<const uint16_t*>(p.x) + int64_t{own_source} * p.k + k);
  }

  CUTLASS_PRAGMA_NO_UNROLL
  for (int step = 0; step / 2 * 16 < tile.rows; ++step) {
    const int row = step / 2 * 16 + lane / 4, first_column = tile.strip * kChannels + step % 2 * 32;
    if (first_column >= p.n) continue;
    const int sources[2] = {__shfl_sync(kAllLanes, own_source, row), __shfl_sync(kAllLanes, own_source, row + 8)};
    const int column = first_column + lane % 4 * 8;
    float sums[4][4] = {};
    float4 bias[2] = {};
    if (tile.group >= 0) multiply<Element>(p, weights, first_column, sources, sums);
    if (tile.group >= 0 && p.bias && column < p.n) {
      for (int half : {0, 1}) bias[half] = p.bias.load4<Element>(int64_t{tile.group} * p.n + column + 4 * half);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = row + 8 * i;
      const float scale = __shfl_sync(kAllLanes, own_scale, token);
      float values[8];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) {
        const ScalesAndBias terms{.bias = reinterpret_cast<float*>(bias)[j], .row_scale = scale};
        values[j] = sources[i] < 0 ? 0.f : scale_and_bias(sums[j % 4][2 * i + j / 4], terms);
      }
      if (token < tile.rows && column < p.n) {
        store_eight<Element>(p.out, int64_t{tile.first_row + token} * p.n + column, values);
      }
    }
  }
}

}  // namespace

void launch(Stream stream, const Plan& plan, const Product& product) {
  const mma::Params p = mma::params_of(product);
  require(product.recipe() == kW16A16 && product.group_sizes && !product.transpose_w && has_aligned_rows(product, p),
          "the shallow kernel takes aligned 16-bit factors, with k first in w, and the groups' sizes");
  require(!(product.w_rest || product.activation || product.scatter || product.c),
          "the shallow kernel only writes the work rows");
  const int strips = ceil_div(p.n, kChannels);
  const int64_t tiles = mma::most_row_tiles(p.groups.num_sizes + 1, p.groups.rows, kTokens) * strips;
  require(tiles <= INT_MAX && p.w_stride <= INT_MAX, "the product has more than 2**31 tiles or weights: split it");

  Stream beside = stream;
  beside.overlap = Overlap::kSetup, beside.next_overlaps = true;
  const tiled::Edges edges = tiled::find_edges(beside, p.groups, plan.edges, kTokens, /*covers_all_rows=*/true);
  launch(beside, plan.sort);
  with_element(product.element, [&]<class Element>(Element) {
    enqueue(beside, "launching the shallow product", shallow_kernel<Element>,
            {.blocks = ceil_div<int64_t>(tiles, kWarps) + 1, .threads = 32 * kWarps, .waits = true}, p, edges, strips);
  });
}

}  // namespace jax_cutlass::shallow
