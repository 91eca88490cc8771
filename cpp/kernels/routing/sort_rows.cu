// This is a radix sort, lowest digit first, so its time does not depend on how the targets repeat. In each pass, one
// launch counts the digits of each block's share, and the next places the rows. A last one searches the sorted keys.
//
// The launches are short and few blocks wide. Under PDL the first runs beside the launch ahead. Once both have ended,
// each of the others releases the next before its own wait, so that a product that follows runs beside them all.

#include "kernels/routing/sort_rows.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <utility>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/group_scan.cuh"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMostBins = 2 * kThreads;  // A thread scans two bins.
constexpr int kBatch = 8;                // A thread holds up to so many rows of a chunk.
constexpr int kTeam = 4;  // One block counts so many shares, so that each placing block has fewer counts to add up.
constexpr int kSearchThreads = 128;

struct Pass {
  const int *keys, *rows;  // Without `rows`, each key's row is its place.
  int *sorted_keys, *sorted_rows;
  int* histograms;  // `[teams, kTeam, bins]`. A share's counts include those of its team's earlier shares.
  int shift, bins, size, last_key;
  int share;  // A block takes so many rows, in whole chunks.
  int batch;  // Few rows are spread thinly, which shortens the launches.

  CUTLASS_DEVICE int chunk() const { return batch * kThreads; }
  CUTLASS_DEVICE int digit(int key) const { return key >> shift & (bins - 1); }
  CUTLASS_DEVICE int end_of(int own_share) const { return min((own_share + 1) * share, size); }

  // A warp takes consecutive rows of the chunk that starts at `first`.
  CUTLASS_DEVICE int own_place(int first, int i) const {
    return i < batch ? first + (threadIdx.x / 32 % kWarps * batch + i) * 32 + threadIdx.x % 32 : size;
  }

  // Loads this thread's keys, with -1 past the last.
  CUTLASS_DEVICE void load(int first, int (&own)[kBatch]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) own[i] = keys[min(own_place(first, i), size - 1)];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i)
      own[i] = own_place(first, i) < size ? (in_range(own[i], last_key) ? own[i] : last_key) : -1;
  }
};

__global__ void __launch_bounds__(kTeam* kThreads, 2) count_digits_kernel(const Pass p) {
  __shared__ int counts[kTeam][kMostBins];
  const int member = threadIdx.x / kThreads, share = blockIdx.x * kTeam + member;
  pdl_release();
  for (int bin = threadIdx.x % kThreads; bin < p.bins; bin += kThreads) counts[member][bin] = 0;
  __syncthreads();
  if (p.rows) pdl_wait(false);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = share * p.share; first < p.end_of(share); first += p.chunk()) {
    int keys[kBatch];
    p.load(first, keys);
    CUTLASS_PRAGMA_UNROLL
    for (int key : keys) {
      if (key >= 0) atomicAdd(&counts[member][p.digit(key)], 1);
    }
  }
  __syncthreads();
  if (const int bin = threadIdx.x; bin < p.bins) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0, sum = 0; i < kTeam; ++i)
      p.histograms[(blockIdx.x * kTeam + i) * p.bins + bin] = sum += counts[i][bin];
  }
  if (!p.rows) pdl_wait(false);
}

CUTLASS_DEVICE int2 plus(int2 a, int2 b) { return {a.x + b.x, a.y + b.y}; }

// Given the counts of each thread's two bins, returns how many rows are in lower bins than each.
CUTLASS_DEVICE int2 in_lower_bins(int2 counts) {
  __shared__ int in_warps[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int sum = saturating_prefix_sum(counts.x + counts.y, INT_MAX);
  __syncthreads();
  if (lane == 31) in_warps[warp] = sum;
  __syncthreads();
  sum += __reduce_add_sync(kAllLanes, lane < warp ? in_warps[lane] : 0);
  return {sum - counts.x - counts.y, sum - counts.y};
}

// Returns the places of this block's first rows in this thread's two bins.
CUTLASS_DEVICE int2 first_places(const Pass& p) {
  constexpr int kLoads = 16;
  const int teams = 2 * threadIdx.x < p.bins ? ceil_div<int>(gridDim.x, kTeam) : 0;
  const auto counts_of = [&](int share) {
    return reinterpret_cast<const int2*>(p.histograms + share * p.bins)[threadIdx.x];
  };
  int2 total = {}, earlier = teams && blockIdx.x % kTeam ? counts_of(blockIdx.x - 1) : int2{};
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = 0; first < teams; first += kLoads) {
    int2 counts[kLoads] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (first + i < teams) counts[i] = counts_of((first + i + 1) * kTeam - 1);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (first + i == blockIdx.x / kTeam) earlier = plus(earlier, total);
      total = plus(total, counts[i]);
    }
  }
  return plus(in_lower_bins(total), earlier);
}

// Does what `__match_any_sync` does, which takes a step for each distinct value.
CUTLASS_DEVICE unsigned lanes_alike(bool has_row, int digit) {
  unsigned peers = __ballot_sync(kAllLanes, has_row);
  CUTLASS_PRAGMA_UNROLL
  for (int bit = 1; bit < kMostBins; bit *= 2) {
    const unsigned lanes = __ballot_sync(kAllLanes, digit & bit);
    peers &= digit & bit ? lanes : ~lanes;
  }
  return peers;
}

// A chunk is first sorted in shared memory, so that the rows of a bin are stored together.
__global__ void __launch_bounds__(kThreads, 4) place_rows_kernel(const Pass p) {
  __shared__ __align__(8) int counts[kWarps][kMostBins], moves[kMostBins];
  __shared__ int2 chunk[kBatch * kThreads];
  int* own = counts[threadIdx.x / 32];
  if (p.rows) pdl_release();
  pdl_wait(!p.rows);
  int2 next = first_places(p);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = blockIdx.x * p.share; first < p.end_of(blockIdx.x); first += p.chunk()) {
    // 1. Rank each row among its warp's in the same bin.
    int keys[kBatch], rows[kBatch], ranks[kBatch] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i)
      rows[i] = p.rows ? p.rows[min(p.own_place(first, i), p.size - 1)] : p.own_place(first, i);
    p.load(first, keys);
    CUTLASS_PRAGMA_UNROLL
    for (int bin = 0; bin < kMostBins; bin += 32) own[bin + threadIdx.x % 32] = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i >= p.batch) break;
      const unsigned peers = lanes_alike(keys[i] >= 0, p.digit(keys[i]));
      __syncwarp();
      ranks[i] = own[p.digit(keys[i])] + __popc(peers & ((1u << threadIdx.x % 32) - 1));
      __syncwarp();
      if (peers >> threadIdx.x % 32 == 1) own[p.digit(keys[i])] = ranks[i] + 1;
    }
    __syncthreads();

    // 2. Find where each warp's rows of each bin start in the chunk, and how far the bin then moves.
    int2 total = {};
    CUTLASS_PRAGMA_UNROLL
    for (auto& of_warp : counts) total = plus(total, reinterpret_cast<int2*>(of_warp)[threadIdx.x]);
    int2 place = in_lower_bins(total);
    reinterpret_cast<int2*>(moves)[threadIdx.x] = {next.x - place.x, next.y - place.y};
    next = plus(next, total);
    CUTLASS_PRAGMA_UNROLL
    for (auto& of_warp : counts) {
      const int2 count = std::exchange(reinterpret_cast<int2*>(of_warp)[threadIdx.x], place);
      place = plus(place, count);
    }
    __syncthreads();

    // 3. Sort the chunk, and store it.
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (keys[i] >= 0) chunk[own[p.digit(keys[i])] + ranks[i]] = {keys[i], rows[i]};
    }
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < min(p.chunk(), p.size - first); i += kThreads) {
      const int2 entry = chunk[i];
      const int to = i + moves[p.digit(entry.x)];
      p.sorted_keys[to] = entry.x, p.sorted_rows[to] = entry.y;
    }
  }
}

__global__ void __launch_bounds__(kSearchThreads)
    find_segments_kernel(const int* keys, int size, int* segments, int count, bool next_overlaps) {
  if (next_overlaps) pdl_release();
  pdl_wait(false);
  for (int key = blockIdx.x * kSearchThreads + threadIdx.x; key < count; key += gridDim.x * kSearchThreads) {
    int below = 0;  // So many keys are known to be less. The search goes eight ways at a time.
    for (int step = 1 << (31 - __clz(size | 1)) / 3 * 3; step; step /= 8) {
      int steps = 0;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 1; i < 8; ++i) steps += below + i * step <= size && keys[below + i * step - 1] < key;
      below += steps * step;
    }
    segments[key] = below;
  }
}

}  // namespace

void launch(Stream stream, const SortRows& problem) {
  const auto& [targets, keys, order, segments, spare, histograms] = problem;
  const int64_t size = targets.size(), blocks = histograms.rows();
  for (const Tensor& list : {targets, keys, order}) expect(list, {DType::kInt32}, {size});
  expect(segments, {DType::kInt32}, {kAnyLength});
  expect(spare, {DType::kInt32}, {2, size});
  expect(histograms, {DType::kInt32}, {kAnyLength, kAnyLength});
  const unsigned bins = histograms.columns(), last_key = segments.size() - 1;
  const int bits = std::countr_zero(bins);
  require(size <= 1 << 27 && segments.size() > 0, "a sort takes up to 2**27 rows, and needs the end of its segments");
  require(std::has_single_bit(bins) && bins >= 2 && bins <= kMostBins && blocks > 0 && blocks <= 1024 &&
              blocks % kTeam == 0,
          "the histograms do not suit this sort");

  const int batch = std::clamp<int64_t>(ceil_div(size, blocks * kThreads), 1, kBatch);
  Pass pass{.keys = targets.as<int>(),
            .histograms = histograms.as<int>(),
            .bins = int(bins),
            .size = int(size),
            .last_key = int(last_key),
            .share = int(ceil_div(size, blocks * batch * kThreads) * batch * kThreads),
            .batch = batch};
  const auto step = [&](auto kernel, int64_t grid, int threads, const auto&... arguments) {
    if (stream.next_overlaps) leave_room_for_next(stream, reinterpret_cast<const void*>(kernel));
    enqueue(stream, "launching the sort of a scatter's rows", kernel,
            {.blocks = grid, .threads = threads, .waits = true}, arguments...);
  };
  for (int later = std::max(ceil_div<int>(std::bit_width(last_key), bits) - 1, 0); later >= 0; --later) {
    pass.sorted_keys = (later % 2 ? spare : keys).as<int>();
    pass.sorted_rows = later % 2 ? spare.as<int>() + size : order.as<int>();
    step(count_digits_kernel, blocks / kTeam, kTeam * kThreads, pass);
    stream.overlap = Overlap::kSetup;
    step(place_rows_kernel, blocks, kThreads, pass);
    pass.keys = pass.sorted_keys, pass.rows = pass.sorted_rows, pass.shift += bits;
  }
  // Waiting blocks hold registers that a product beside them lacks, so a thread searches for several keys.
  const int64_t searchers = std::clamp<int64_t>(2 * device_facts(stream.device).multiprocessors,
                                                ceil_div<int64_t>(segments.size(), 4 * kSearchThreads),
                                                ceil_div<int64_t>(segments.size(), kSearchThreads));
  step(find_segments_kernel, searchers, kSearchThreads, keys.as<int>(), int(size), segments.as<int>(),
       int(segments.size()), stream.next_overlaps);
}

}  // namespace jax_cutlass
