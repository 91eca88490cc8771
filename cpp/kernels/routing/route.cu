// A stable counting sort of slots by expert. Each warp takes a run of consecutive slots, so a slot's place is the
// number of slots with a lower id, plus those with its own id in earlier blocks, earlier warps and earlier in its run.

#include <cub/block/block_scan.cuh>

#include "kernels/arch/overlap.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/element.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// The counts must fit in the 48 KiB of shared memory that need no opt-in.
constexpr int kMaxExperts = 1408;

struct Params {
  const int* ids;
  int *order, *tokens, *position, *group_sizes, *histograms;
  int num_slots, num_experts, top_k, slots_per_warp;

  // One for each expert, and the last for the ids that name none.
  CUTLASS_HOST_DEVICE int num_bins() const { return num_experts + 1; }
};

// Calls `visit(slot, bin, peers)` for this warp's slots, 32 at a time. `peers` are the lanes that have the same bin.
template <class Visit>
CUTLASS_DEVICE void for_each_slot(const Params& params, Visit visit) {
  const int64_t begin = int64_t(blockIdx.x * kWarps + threadIdx.x / 32) * params.slots_per_warp;
  const int64_t end = min(begin + params.slots_per_warp, int64_t(params.num_slots));
  for (int64_t first = begin; first < end; first += 32) {
    const int64_t slot = first + threadIdx.x % 32;
    const unsigned lanes = __ballot_sync(kAllLanes, slot < end);
    if (slot < end) {
      const int id = params.ids[slot];
      const int bin = in_range(id, params.num_experts) ? id : params.num_experts;
      visit(int(slot), bin, __match_any_sync(lanes, bin));
    }
    __syncwarp();
  }
}

CUTLASS_DEVICE int lanes_below(unsigned lanes) { return __popc(lanes & ((1u << threadIdx.x % 32) - 1)); }

// Fills `counts[warp][bin]`.
CUTLASS_DEVICE void count(const Params& params, int* counts) {
  for (int i = threadIdx.x; i < kWarps * params.num_bins(); i += kThreads) counts[i] = 0;
  __syncthreads();
  int* own = counts + threadIdx.x / 32 * params.num_bins();
  for_each_slot(params, [&](int, int bin, unsigned peers) {
    if (lanes_below(peers) == 0) own[bin] += __popc(peers);
  });
  __syncthreads();
}

CUTLASS_DEVICE int block_count(const Params& params, const int* counts, int bin) {
  int total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += counts[warp * params.num_bins() + bin];
  return total;
}

__global__ void __launch_bounds__(kThreads) histogram_kernel(const Params params) {
  extern __shared__ int counts[];
  count(params, counts);
  for (int bin = threadIdx.x; bin < params.num_bins(); bin += kThreads) {
    params.histograms[blockIdx.x * params.num_bins() + bin] = block_count(params, counts, bin);
  }
}

// Turns `counts[warp][bin]` into the place of that warp's first slot in that bin.
CUTLASS_DEVICE void counts_to_places(const Params& params, int* counts) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  int in_lower_bins = 0;
  for (int first = 0; first < params.num_bins(); first += kThreads) {
    const int bin = first + threadIdx.x;
    int total = 0, in_earlier_blocks = 0;
    if (bin < params.num_bins() && gridDim.x == 1) {
      total = block_count(params, counts, bin);
    } else if (bin < params.num_bins()) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int in_block = params.histograms[block * params.num_bins() + bin];
        total += in_block;
        in_earlier_blocks += block < blockIdx.x ? in_block : 0;
      }
    }
    int place, in_these_bins;
    Scan(scan_storage).ExclusiveSum(total, place, in_these_bins);
    place += in_lower_bins + in_earlier_blocks;
    in_lower_bins += in_these_bins;
    if (blockIdx.x == 0 && bin < params.num_experts) params.group_sizes[bin] = total;
    for (int warp = 0; warp < kWarps && bin < params.num_bins(); ++warp) {
      int& entry = counts[warp * params.num_bins() + bin];
      const int in_warp = entry;
      entry = place;
      place += in_warp;
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads, 1) place_kernel(const Params params) {
  extern __shared__ int counts[];
  take_turn();
  count(params, counts);
  counts_to_places(params, counts);
  int* next_place = counts + threadIdx.x / 32 * params.num_bins();
  for_each_slot(params, [&](int slot, int bin, unsigned peers) {
    const int place = next_place[bin] + lanes_below(peers);
    __syncwarp(peers);
    if (lanes_below(peers) == 0) next_place[bin] += __popc(peers);
    params.order[place] = slot;
    params.tokens[place] = slot / params.top_k;
    params.position[slot] = bin < params.num_experts ? place : -1;
  });
}

}  // namespace

void launch(Stream stream, const Route& problem) {
  const int blocks = problem.histograms.rows(), num_slots = problem.expert_ids.size();
  require(problem.group_sizes.size() <= kMaxExperts, "the routing kernel takes at most 1408 experts");
  require(blocks > 0 && problem.top_k > 0, "routing needs a block, and a positive top_k");
  for (const Tensor& slots : {problem.expert_ids, problem.order, problem.tokens, problem.position}) {
    expect(slots, {DType::kInt32}, {slots.rows(), slots.columns()});
    require(slots.size() == num_slots, "routing needs one of each index for each slot");
  }
  expect(problem.group_sizes, {DType::kInt32}, {kAnyLength});
  expect(problem.histograms, {DType::kInt32}, {blocks, problem.group_sizes.size() + 1});
  const Params params{.ids = problem.expert_ids.as<int>(),
                      .order = problem.order.as<int>(),
                      .tokens = problem.tokens.as<int>(),
                      .position = problem.position.as<int>(),
                      .group_sizes = problem.group_sizes.as<int>(),
                      .histograms = problem.histograms.as<int>(),
                      .num_slots = num_slots,
                      .num_experts = int(problem.group_sizes.size()),
                      .top_k = problem.top_k,
                      .slots_per_warp = 32 * ceil_div(num_slots, blocks * kThreads)};
  const int shared_bytes = kWarps * params.num_bins() * sizeof(int);
  if (blocks > 1) histogram_kernel<<<blocks, kThreads, shared_bytes, stream.handle>>>(params);
  place_kernel<<<blocks, kThreads, shared_bytes, stream.handle>>>(params);
  check_cuda(cudaGetLastError(), "launching the routing kernel");
}

}  // namespace jax_cutlass
