// Sums each group's rows in a fixed order. A block takes 256 columns of one part of a group, and a thread 8 of them.

#include "kernels/arch/launch.h"
#include "kernels/common/contract.h"
#include "kernels/common/eight.cuh"
#include "kernels/common/group_scan.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kColumnsPerThread = 8, kStrip = 32 * kColumnsPerThread;
static_assert(kStrip == kThreads, "each thread adds up the warps' sums for one column");
constexpr int kBatch = 8;         // Each thread has so many loads in flight.
constexpr int kMaxBlocks = 8192;  // The grid is limited because each block may read all the sizes.

struct Params {
  Groups groups;
  const void* rows;
  const int* index;
  const float* alpha;
  FloatArray weights, out;
  int num_sources, columns, strips, parts, matrices;
};

// Finds where each entry of the sizes starts. A whole warp asks, for entries in rising order.
class Starts {
 public:
  CUTLASS_DEVICE int of(const Groups& groups, int entry) {
    unsigned sum = 0;
#pragma unroll 4
    for (int i = entry_ + threadIdx.x % 32; i < entry; i += 32) sum = min(sum + groups.size_of(i), groups.rows);
    entry_ = entry;
    return start_ = min(start_ + __shfl_sync(kAllLanes, saturating_prefix_sum(sum, groups.rows), 31), groups.rows);
  }

 private:
  int entry_ = 0;
  unsigned start_ = 0;
};

// Adds this thread's share of the work rows from `begin` to `end`. Warps take rows by turns, and each lane looks up one
// of its warp's next 32.
template <class Element>
CUTLASS_DEVICE void add_rows(const Params& params, unsigned begin, unsigned end, int column,
                             float (&sums)[kColumnsPerThread]) {
  const unsigned pitch = params.columns / kColumnsPerThread;
  const auto* start = static_cast<const Eight<Element>*>(params.rows) + column / kColumnsPerThread;
  CUTLASS_PRAGMA_NO_UNROLL
  for (unsigned first = begin + threadIdx.x / 32; first < end; first += kThreads) {
    const unsigned row = first + threadIdx.x % 32 * kWarps;
    const int own = row >= end ? -1 : params.index ? params.index[row] : int(row);
    const float given = params.weights && row < end ? params.weights.load<Element>(row) : 1.f;
    const float own_weight = in_range(own, params.num_sources) ? given : 0.f;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int batch = 0; batch < 32 && first + batch * kWarps < end; batch += kBatch) {
      Eight<Element> terms[kBatch] = {};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const unsigned source = __shfl_sync(kAllLanes, own, batch + i);
        if (in_range(source, params.num_sources) && column < params.columns) terms[i] = start[uint64_t(source) * pitch];
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float weight = __shfl_sync(kAllLanes, own_weight, batch + i);
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kColumnsPerThread; ++j) sums[j] = fmaf(weight, terms[i][j], sums[j]);
      }
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads) column_sums_kernel(const Params params) {
  __shared__ __align__(16) float shares[kWarps][kStrip];
  const Groups& groups = params.groups;
  const int offset = value_or(groups.offset, 0);
  Starts starts;
  const int first_column = blockIdx.x % params.strips * kStrip, part = blockIdx.x / params.strips, parts = params.parts;
  // The last groups go first, since L2 still holds the rows that the kernel before wrote last.
  for (int group = gridDim.y - 1 - blockIdx.y; group < params.matrices; group += gridDim.y) {
    const int64_t entry = int64_t(group) + offset;
    int begin = 0, rows = 0;
    if (entry >= 0 && entry < groups.num_sizes) {
      const int size = groups.size_of(entry);
      begin = starts.of(groups, entry), rows = min(size, groups.rows - begin);
    }
    const int each = ceil_div(rows, parts), own_column = threadIdx.x % 32 * kColumnsPerThread;
    float sums[kColumnsPerThread] = {};
    add_rows<Element>(params, begin + min(part * each, rows), begin + min((part + 1) * each, rows),
                      first_column + own_column, sums);

    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kColumnsPerThread; ++i) shares[threadIdx.x / 32][own_column + i] = sums[i];
    __syncthreads();
    if (const int column = first_column + threadIdx.x; column < params.columns) {
      float sum = 0;
      CUTLASS_PRAGMA_UNROLL
      for (const auto& share : shares) sum += share[threadIdx.x];
      sum = rows > 0 ? sum * value_or(params.alpha, 1.f) : 0.f;
      const int64_t at = (int64_t(group) * parts + part) * params.columns + column;
      params.out.store<Element>(at, sum);
    }
    __syncthreads();
  }
}

}  // namespace

void launch(Stream stream, const ColumnSums& problem) {
  const Tensor &rows = problem.rows, &out = problem.out;
  const int64_t m = problem.work_rows();
  expect(rows, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {kAnyLength, kAnyLength});
  expect(problem.group_sizes, {DType::kInt32}, {kAnyLength});
  expect(problem.group_offset, {DType::kInt32}, {});
  expect(problem.index, {DType::kInt32}, {m});
  expect(problem.weights, {rows.dtype, DType::kFloat32}, {m});
  expect(problem.alpha, {DType::kFloat32}, {});
  expect(out, {rows.dtype, DType::kFloat32}, {kAnyLength, kAnyLength, rows.columns()});
  require(rows.columns() % kColumnsPerThread == 0, "rows to sum must be a multiple of 8 long");
  if (out.size() == 0) return;

  const int64_t strips = ceil_div<int64_t>(rows.columns(), kStrip), per_group = strips * out.rows();
  require(per_group <= INT_MAX, "a group's rows are summed in too many parts");
  const int groups_at_once = std::clamp<int64_t>(kMaxBlocks / per_group, 1, out.matrices());
  const Params params{.groups = Groups::of(problem),
                      .rows = rows.data,
                      .index = problem.index.as<int>(),
                      .alpha = problem.alpha.as<float>(),
                      .weights = problem.weights,
                      .out = out,
                      .num_sources = int(rows.rows()),
                      .columns = int(rows.columns()),
                      .strips = int(strips),
                      .parts = int(out.rows()),
                      .matrices = int(out.matrices())};
  with_float(rows.dtype, [&]<class Element>(Element) {
    enqueue(stream, "launching the column sums", column_sums_kernel<Element>,
            {.blocks = per_group, .threads = kThreads, .blocks_y = groups_at_once}, params);
  });
}

}  // namespace jax_cutlass
