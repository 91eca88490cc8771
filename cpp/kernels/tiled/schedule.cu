#include "kernels/tiled/schedule.cuh"

#include <algorithm>
#include <climits>

#include "kernels/common/device.h"

namespace jax_cutlass::tiled {
namespace {

constexpr int kWarps = 32;

// `sums[i]` becomes the sum of the values before `i`, or `limit` if that is less. Each warp takes a run of them.
template <class Value>
CUTLASS_DEVICE void scan(unsigned count, unsigned limit, Value value, int* sums) {
  __shared__ unsigned totals[kWarps];
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, run = ceil_div(count, 32u * kWarps) * 32;
  const unsigned begin = warp * run, end = min(begin + run, count);
  auto over_lanes = [&](unsigned own) { return __shfl_sync(kAllLanes, saturating_prefix_sum(own, limit), 31); };

  unsigned own = 0;
#pragma unroll 8
  for (unsigned i = begin + lane; i < end; i += 32) own = min(own + value(i), limit);
  const unsigned total = over_lanes(own);
  if (lane == 0) totals[warp] = total;
  __syncthreads();

  unsigned before = over_lanes(lane < warp ? totals[lane] : 0);
  for (unsigned first = begin; first < end; first += 32) {
    const unsigned i = first + lane, sum = min(before + saturating_prefix_sum(i < end ? value(i) : 0, limit), limit);
    if (i < end) sums[i + 1] = sum;
    before = __shfl_sync(kAllLanes, sum, 31);
  }
  if (threadIdx.x == 0) sums[0] = 0;
  __syncthreads();
}

__global__ void __launch_bounds__(32 * kWarps) edges_kernel(const Edges edges, int tokens, bool covers_all_rows) {
  const Groups& groups = edges.groups;
  scan(edges.entries(), groups.rows, [&](int entry) { return groups.size_of(entry); }, edges.rows);
  if (tokens == 0) return;
  const int shift = __ffs(tokens) - 1;
  auto row_tiles = [&](int entry) {
    const unsigned size = edges.rows[entry + 1] - edges.rows[entry];
    return covers_all_rows || edges.group_of(entry) >= 0 ? (size + tokens - 1) >> shift : 0;
  };
  scan(edges.entries(), groups.rows, row_tiles, edges.row_tiles);
}

}  // namespace

Edges find_edges(Stream stream, const Groups& groups, const Tensor& scratch, int tokens, bool covers_all_rows) {
  require(scratch.rows() == 2 && scratch.columns() == groups.num_sizes + 2, "the edges' scratch has the wrong shape");
  const Edges edges{groups, scratch.as<int>(), scratch.as<int>() + scratch.columns()};
  edges_kernel<<<1, 32 * kWarps, 0, stream.handle>>>(edges, tokens, covers_all_rows);
  check_cuda(cudaGetLastError(), "launching the sum of the group sizes");
  return edges;
}

int count_blocks(Stream stream, int64_t tiles, int tokens) {
  require(tiles <= INT_MAX, "the product has more than 2**31 tiles: split it");
  // Several times as many as fit at once, so that the hardware evens out unequal tiles.
  return is_tiny(tokens) ? std::min<int64_t>(tiles, 64 * device_facts(stream.device).multiprocessors) : tiles;
}

}  // namespace jax_cutlass::tiled
