// This is a stable counting sort of slots by expert. Each warp takes a run of consecutive slots, so a slot's place is
// the number of slots with a lower id, plus those with its own id in earlier blocks, earlier warps and earlier in its
// run.
//
// Many slots take two launches, of which the first counts each block's slots. With fewer, every block counts them all.

#include <cub/block/block_scan.cuh>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/element.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
// The counts must fit in the 48 KiB of shared memory that need no opt-in.
constexpr int kMaxExperts = 1408;
constexpr int kMostRecounted = 1 << 16;
constexpr int kBatch = 8;  // Each thread has so many loads in flight.

struct Params {
  const int* ids;
  int *order, *tokens, *position, *group_sizes, *histograms;
  int num_slots, num_experts, top_k, slots_per_warp;
  bool next_overlaps;

  // There is a bin for each expert, and a last one for the ids that name none.
  CUTLASS_HOST_DEVICE int num_bins() const { return num_experts + 1; }
  CUTLASS_DEVICE int bin_of(int id) const { return in_range(id, num_experts) ? id : num_experts; }
};

struct Run {
  int64_t begin, end;
};

CUTLASS_DEVICE Run own_run(const Params& params) {
  const int64_t begin = int64_t(blockIdx.x * kWarps + threadIdx.x / 32) * params.slots_per_warp;
  return {begin, min(begin + params.slots_per_warp, int64_t(params.num_slots))};
}

// Fills `counts[warp][bin]`. `kSharers` threads go through `run`, and `warp_of(slot)` says for whom a slot counts.
template <int kSharers, class Warp>
CUTLASS_DEVICE void count(const Params& params, const Run& run, int* counts, Warp warp_of) {
  for (int i = threadIdx.x; i < kWarps * params.num_bins(); i += kThreads) counts[i] = 0;
  __syncthreads();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int64_t first = run.begin + threadIdx.x % kSharers; first < run.end; first += kBatch * kSharers) {
    const int left = run.end - first;
    int ids[kBatch];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) ids[i] = i * kSharers < left ? params.ids[first + i * kSharers] : 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i * kSharers >= left) break;
      atomicAdd(&counts[warp_of(int(first) + i * kSharers) * params.num_bins() + params.bin_of(ids[i])], 1);
    }
  }
  __syncthreads();
}

CUTLASS_DEVICE void count_own_runs(const Params& params, int* counts) {
  count<32>(params, own_run(params), counts, [](int) { return threadIdx.x / 32; });
}

CUTLASS_DEVICE int block_count(const Params& params, const int* counts, int bin) {
  int total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += counts[warp * params.num_bins() + bin];
  return total;
}

__global__ void __launch_bounds__(kThreads) histogram_kernel(const Params params) {
  extern __shared__ int counts[];
  count_own_runs(params, counts);
  for (int bin = threadIdx.x; bin < params.num_bins(); bin += kThreads) {
    params.histograms[blockIdx.x * params.num_bins() + bin] = block_count(params, counts, bin);
  }
}

// Turns `counts[warp][bin]` into the place of that warp's first slot in that bin.
template <bool kCountedAll>
CUTLASS_DEVICE void counts_to_places(const Params& params, int* counts) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  int in_lower_bins = 0;
  for (int first = 0; first < params.num_bins(); first += kThreads) {
    const int bin = first + threadIdx.x;
    int total = 0, in_earlier_blocks = 0;
    if (bin < params.num_bins() && kCountedAll) {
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

CUTLASS_DEVICE void place_run(const Params& params, const Run& run, int* places) {
  int* next_place = places + threadIdx.x / 32 * params.num_bins();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int64_t first = run.begin; first < run.end; first += 32) {
    const bool has_slot = threadIdx.x % 32 < run.end - first;
    const unsigned lanes = __ballot_sync(kAllLanes, has_slot);
    if (has_slot) {
      const int slot = first + threadIdx.x % 32, bin = params.bin_of(params.ids[slot]);
      const unsigned peers = __match_any_sync(lanes, bin);
      const int rank = __popc(peers & ((1u << threadIdx.x % 32) - 1)), place = next_place[bin] + rank;
      __syncwarp(peers);
      if (rank == 0) next_place[bin] += __popc(peers);
      params.order[place] = slot;
      params.tokens[place] = slot / params.top_k;
      params.position[slot] = bin < params.num_experts ? place : -1;
    }
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kThreads, 1) place_kernel(const Params params) {
  extern __shared__ int counts[];
  pdl_wait(params.next_overlaps);
  count_own_runs(params, counts);
  counts_to_places<false>(params, counts);
  place_run(params, own_run(params), counts);
}

// The first warp has no slots, and stands for the earlier blocks. The later blocks' slots count for the last.
constexpr int kSortedPerBlock = kThreads - 32;

__global__ void __launch_bounds__(kThreads, 1) sort_kernel(const Params params) {
  extern __shared__ int counts[];
  pdl_wait(params.next_overlaps);
  const int origin = blockIdx.x * kSortedPerBlock - 32, begin = origin + threadIdx.x / 32 * 32;
  count<kThreads>(params, {0, params.num_slots}, counts,
                  [&](int slot) { return min(max(slot - origin, 0) / 32, kWarps - 1); });
  counts_to_places<true>(params, counts);
  if (threadIdx.x >= 32) place_run(params, {begin, min(begin + 32, params.num_slots)}, counts);
}

}  // namespace

void launch(Stream stream, const Route& problem) {
  const int blocks = problem.histograms.rows(), num_slots = problem.expert_ids.size();
  require(problem.group_sizes.size() <= kMaxExperts, "the routing kernel takes at most 1408 experts");
  require(blocks > 0 && problem.top_k > 0, "routing needs a block, and a positive top_k");
  require(blocks > 1 || num_slots <= kMostRecounted, "routing so many slots needs several histograms");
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
                      .slots_per_warp = 32 * ceil_div(num_slots, blocks * kThreads),
                      .next_overlaps = stream.next_overlaps};
  const int shared_bytes = kWarps * params.num_bins() * sizeof(int);
  const char* action = "launching the routing kernel";
  if (blocks == 1) {
    enqueue(stream, action, sort_kernel,
            {.blocks = std::max(1, ceil_div(num_slots, kSortedPerBlock)),
             .threads = kThreads,
             .shared_bytes = shared_bytes,
             .waits = true},
            params);
  } else {
    enqueue(stream, action, histogram_kernel, {blocks, kThreads, shared_bytes}, params);
    enqueue(stream, action, place_kernel, {blocks, kThreads, shared_bytes}, params);
  }
}

}  // namespace jax_cutlass
