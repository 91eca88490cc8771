// Sums each group's rows in a fixed order. A block takes 64 columns of one part of a group, and a thread 8 of them.

#include "kernels/common/contract.h"
#include "kernels/common/group_scan.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kThreads = 256;
constexpr int kColumnsPerThread = 8, kThreadsPerRow = 8, kStrip = kColumnsPerThread * kThreadsPerRow;
constexpr int kRowsPerPass = kThreads / kThreadsPerRow;
constexpr int kBatch = 4;         // Loads in flight for each thread
constexpr int kMaxBlocks = 8192;  // Each may read all the sizes.

struct Params {
  Groups groups;
  const uint4* rows;
  const int* index;
  const float* alpha;
  FloatArray weights, out;
  int num_sources, columns, strips, parts;
  int64_t items;
};

// Where each entry of the sizes starts. A whole warp asks, for entries in rising order.
class Starts {
 public:
  CUTLASS_DEVICE int of(const Groups& groups, int entry) {
    unsigned sum = 0;
    for (int i = entry_ + threadIdx.x % 32; i < entry; i += 32) sum = min(sum + groups.size_of(i), groups.rows);
    entry_ = entry;
    return start_ = min(start_ + __shfl_sync(kAllLanes, saturating_prefix_sum(sum, groups.rows), 31), groups.rows);
  }

 private:
  int entry_ = 0;
  unsigned start_ = 0;
};

// Adds this thread's share of the work rows from `begin` to `end`.
template <class Element>
CUTLASS_DEVICE void add_rows(const Params& params, unsigned begin, unsigned end, int column,
                             float (&sums)[kColumnsPerThread]) {
  for (unsigned first = begin + threadIdx.x / kThreadsPerRow; first < end; first += kBatch * kRowsPerPass) {
    int sources[kBatch];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const unsigned row = first + i * kRowsPerPass;
      sources[i] = row >= end ? -1 : params.index ? params.index[row] : int(row);
    }
    uint4 terms[kBatch] = {};
    float weights[kBatch] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (!in_range(sources[i], params.num_sources)) continue;
      terms[i] = params.rows[(int64_t(sources[i]) * params.columns + column) / kColumnsPerThread];
      weights[i] = params.weights ? params.weights.load<Element>(first + i * kRowsPerPass) : 1.f;
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t words[] = {terms[i].x, terms[i].y, terms[i].z, terms[i].w};
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kColumnsPerThread; j += 2) {
        const float2 pair = unpack<Element>(words[j / 2]);
        sums[j] = fmaf(weights[i], pair.x, sums[j]), sums[j + 1] = fmaf(weights[i], pair.y, sums[j + 1]);
      }
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads) column_sums_kernel(const Params params) {
  // Padded, so that a row's threads write to different banks.
  __shared__ float shares[kRowsPerPass][kStrip + 1];
  const Groups& groups = params.groups;
  const int offset = value_or(groups.offset, 0);
  Starts starts;
  for (int64_t item = blockIdx.x; item < params.items; item += gridDim.x) {
    const int64_t out_row = item / params.strips, entry = out_row / params.parts + offset;
    const int first_column = item % params.strips * kStrip, part = out_row % params.parts;
    int begin = 0, rows = 0;
    if (entry >= 0 && entry < groups.num_sizes) {
      const int size = groups.size_of(entry);
      begin = starts.of(groups, entry), rows = min(size, groups.rows - begin);
    }
    const int each = ceil_div(rows, params.parts), own_column = threadIdx.x % kThreadsPerRow * kColumnsPerThread;
    float sums[kColumnsPerThread] = {};
    if (first_column + own_column < params.columns) {
      add_rows<Element>(params, begin + min(part * each, rows), begin + min((part + 1) * each, rows),
                        first_column + own_column, sums);
    }

    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kColumnsPerThread; ++i) shares[threadIdx.x / kThreadsPerRow][own_column + i] = sums[i];
    __syncthreads();
    if (const int column = first_column + threadIdx.x; threadIdx.x < kStrip && column < params.columns) {
      float sum = 0;
      CUTLASS_PRAGMA_UNROLL
      for (const auto& share : shares) sum += share[threadIdx.x];
      sum = rows > 0 ? sum * value_or(params.alpha, 1.f) : 0.f;
      const int64_t at = out_row * params.columns + column;
      if (params.out.is_float32) {
        static_cast<float*>(params.out.data)[at] = sum;
      } else {
        static_cast<Element*>(params.out.data)[at] = Element(sum);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void launch(Stream stream, const ColumnSums& problem) {
  const Tensor &rows = problem.rows, &out = problem.out;
  const int64_t m = problem.work_rows();
  expect(rows, {DType::kBFloat16, DType::kFloat16}, {kAnyLength, kAnyLength});
  expect(problem.group_sizes, {DType::kInt32}, {kAnyLength});
  expect(problem.group_offset, {DType::kInt32}, {});
  expect(problem.index, {DType::kInt32}, {m});
  expect(problem.weights, {rows.dtype, DType::kFloat32}, {m});
  expect(problem.alpha, {DType::kFloat32}, {});
  expect(out, {rows.dtype, DType::kFloat32}, {kAnyLength, kAnyLength, rows.columns()});
  require(rows.columns() % kColumnsPerThread == 0, "rows to sum must be a multiple of 8 long");
  expect_aligned(rows);
  if (out.size() == 0) return;

  const int strips = ceil_div<int>(rows.columns(), kStrip);
  const Params params{.groups = Groups::of(problem),
                      .rows = rows.as<uint4>(),
                      .index = problem.index.as<int>(),
                      .alpha = problem.alpha.as<float>(),
                      .weights = problem.weights,
                      .out = out,
                      .num_sources = int(rows.rows()),
                      .columns = int(rows.columns()),
                      .strips = strips,
                      .parts = int(out.rows()),
                      .items = out.matrices() * out.rows() * strips};
  with_element(rows.dtype, [&]<class Element>(Element) {
    column_sums_kernel<Element><<<std::min<int64_t>(params.items, kMaxBlocks), kThreads, 0, stream.handle>>>(params);
  });
  check_cuda(cudaGetLastError(), "launching the column sums' kernel");
}

}  // namespace jax_cutlass
