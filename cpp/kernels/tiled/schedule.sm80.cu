#include "kernels/tiled/schedule.cuh"

#include <algorithm>
#include <climits>

#include "kernels/arch/device.h"
#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"

namespace jax_cutlass::tiled {
namespace {

constexpr int kWarps = 32, kThreads = 32 * kWarps, kMaxScanBlocks = 64;
constexpr int kBatch = 8;  // Each thread has so many loads in flight.

// Both counts are cut off at the number of rows.
struct Count {
  unsigned rows, tiles;
};

// Gives every thread the sum of `own` over the threads before it, and adds all of them to `carry`.
CUTLASS_DEVICE Count scan_block(Count own, unsigned limit, Count& carry) {
  __shared__ Count totals[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  auto add = [&](Count a, Count b) { return Count{min(a.rows + b.rows, limit), min(a.tiles + b.tiles, limit)}; };
  auto over_lanes = [&](Count a) {
    return Count{saturating_prefix_sum(a.rows, limit), saturating_prefix_sum(a.tiles, limit)};
  };
  auto of_lane = [&](Count a, int from) {
    const Count value{__shfl_sync(kAllLanes, a.rows, from), __shfl_sync(kAllLanes, a.tiles, from)};
    return from < 0 ? Count{} : value;
  };
  const Count in_warp = over_lanes(own);
  __syncthreads();
  if (lane == 31) totals[warp] = in_warp;
  __syncthreads();
  const Count warps = over_lanes(totals[lane]);
  const Count before = add(add(carry, of_lane(warps, warp - 1)), of_lane(in_warp, lane - 1));
  carry = add(carry, of_lane(warps, 31));
  return before;
}

// Each of the first `blocks` takes `run` entries, and adds up those before them for itself. Sizes are not yet cut off
// where the rows end, so the entries after that have too many tiles before them, and no search reaches them.
CUTLASS_DEVICE void find_run(const Edges& edges, int tokens, bool covers_all_rows, unsigned run) {
  const Groups& groups = edges.groups;
  const unsigned limit = groups.rows, begin = blockIdx.x * run, end = min(begin + run, edges.entries());
  const int offset = value_or(groups.offset, 0), shift = __ffs(tokens) - 1;
  auto count = [&](int entry, unsigned size) {
    const bool has_tiles = tokens > 0 && (covers_all_rows || groups.group_of(entry, offset) >= 0);
    return Count{size, has_tiles ? (size + tokens - 1) >> shift : 0};
  };

  Count earlier{}, carry{};
  for (unsigned first = threadIdx.x; first < begin; first += kBatch * kThreads) {
    unsigned sizes[kBatch];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) sizes[i] = first + i * kThreads < begin ? groups.sizes[first + i * kThreads] : 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Count own = count(first + i * kThreads, min(max(int(sizes[i]), 0), groups.rows));
      earlier = {min(earlier.rows + own.rows, limit), min(earlier.tiles + own.tiles, limit)};
    }
  }
  if (begin > 0) scan_block(earlier, limit, carry);
  for (unsigned entry = begin + threadIdx.x; entry - threadIdx.x < end; entry += kThreads) {
    const unsigned size = entry < end ? groups.size_of(entry) : 0;
    const Count before = scan_block(count(entry, size), limit, carry);
    if (entry >= end) continue;
    edges.rows[entry] = before.rows;
    edges.row_tiles[entry] = before.tiles;
    if (entry == groups.num_sizes) edges.rows[entry + 1] = limit;
    if (before.rows < limit && size >= limit - before.rows) {
      edges.row_tiles[edges.entries()] = before.tiles + count(entry, limit - before.rows).tiles;
    }
  }
}

CUTLASS_DEVICE void clear(float* data, int64_t size, unsigned block, unsigned blocks) {
  const int64_t thread = block * kThreads + threadIdx.x;
  for (int64_t i = thread; i < size / 4; i += blocks * kThreads) reinterpret_cast<float4*>(data)[i] = {};
  if (thread < size % 4) data[size - 1 - thread] = 0;
}

__global__ void __launch_bounds__(kThreads)
    edges_kernel(const Edges edges, int tokens, bool covers_all_rows, unsigned run, float* cleared, int64_t size,
                 bool next_overlaps) {
  if (next_overlaps) pdl_release();
  const unsigned blocks = ceil_div(unsigned(edges.entries()), run);
  blockIdx.x < blocks ? find_run(edges, tokens, covers_all_rows, run)
                      : clear(cleared, size, blockIdx.x - blocks, gridDim.x - blocks);
}

}  // namespace

Edges find_edges(Stream stream, const Groups& groups, const Tensor& scratch, int tokens, bool covers_all_rows,
                 const Tensor& cleared) {
  expect(scratch, {DType::kInt32}, {2, groups.num_sizes + 2});
  const Edges edges{groups, scratch.as<int>(), scratch.as<int>() + scratch.columns()};
  const int run = ceil_div(edges.entries(), kMaxScanBlocks * kThreads) * kThreads;
  const int64_t size = cleared ? cleared.size() : 0;
  const int clearing =
      std::min<int64_t>(ceil_div<int64_t>(size, 4 * kThreads), device_facts(stream.device).multiprocessors);
  const int blocks = ceil_div(edges.entries(), run) + clearing;
  enqueue(stream, "launching the sum of the group sizes", edges_kernel, {blocks, kThreads}, edges, tokens,
          covers_all_rows, run, cleared.as<float>(), size, stream.next_overlaps);
  return edges;
}

int count_blocks(Stream stream, int64_t tiles, int tokens) {
  require(tiles <= INT_MAX, "the product has more than 2**31 tiles: split it");
  // Several times as many as fit at once, so that the hardware evens out unequal tiles.
  return is_tiny(tokens) ? std::min<int64_t>(tiles, 64 * device_facts(stream.device).multiprocessors) : tiles;
}

}  // namespace jax_cutlass::tiled
