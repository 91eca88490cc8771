// A block takes a row, and reads it twice: for its largest number, then from the cache to quantize it.

#include <algorithm>
#include <climits>

#include "kernels/arch/launch.h"
#include "kernels/common/contract.h"
#include "kernels/quantize/eights.cuh"
#include "kernels/quantize/quantize.h"

namespace jax_cutlass {
namespace {

constexpr int kMostWarps = 8, kEightsPerThread = 4;

template <class Source>
__global__ void __launch_bounds__(32 * kMostWarps)
    quantize_rows_kernel(const Eight<Source>* a, int eights, uint2* values, float* scales) {
  const int64_t first = int64_t{blockIdx.x} * eights;
  uint32_t largest = 0;
#pragma unroll kEightsPerThread
  for (int i = threadIdx.x; i < eights; i += blockDim.x)
    largest = max(largest, largest_of(Eight<Source>(a[first + i])));

  __shared__ uint32_t in_warp[kMostWarps];
  largest = __reduce_max_sync(kAllLanes, largest);
  if (threadIdx.x % 32 == 0) in_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  const float scale = scale_for(__reduce_max_sync(kAllLanes, in_warp[min(threadIdx.x % 32, blockDim.x / 32 - 1)]));
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;

#pragma unroll kEightsPerThread
  for (int i = threadIdx.x; i < eights; i += blockDim.x) {
    const Eight<Source> own = a[first + i];
    values[first + i] = quantize_eight(scale, [&](int j) { return own[j]; });
  }
}

}  // namespace

void launch(Stream stream, const QuantizeRows& problem) {
  const auto& [a, values, scales] = problem;
  expect(a, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {kAnyLength, kAnyLength, kAnyLength});
  expect(values, {DType::kFloat8E4M3}, {a.matrices(), a.rows(), a.columns()});
  expect(scales, {DType::kFloat32}, {a.matrices(), 1, a.rows()});
  require(a.columns() % kSide == 0, "rows to quantize must be multiples of 8 long");
  require(scales.size() <= INT_MAX, "the array to quantize has more than 2**31 rows: split it");
  if (scales.size() == 0) return;
  const int eights = a.columns() / kSide, warps = std::clamp(ceil_div(eights, 32 * kEightsPerThread), 1, kMostWarps);
  auto run = [&]<class Source>(Source) {
    enqueue(stream, "launching the quantizing kernel", quantize_rows_kernel<Source>,
            {problem.scales.size(), 32 * warps}, problem.a.as<const Eight<Source>>(), eights,
            problem.values.as<uint2>(), problem.scales.as<float>());
  };
  a.dtype == DType::kFloat32 ? run(0.f) : with_element(a.dtype, run);
}

}  // namespace jax_cutlass
