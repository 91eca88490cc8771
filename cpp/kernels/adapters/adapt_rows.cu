// Adds its adapter's update to each of a few rows, and applies the activation. A block takes one row.

#include "kernels/activation.cuh"
#include "kernels/adapters/adapters.h"
#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/eight.cuh"

namespace jax_cutlass::adapters {
namespace {

constexpr int kThreads = AdaptRows::kMaxRank;
constexpr int kBatch = 8;  // Each thread has so many loads in flight.

struct Factors {
  const char *a, *b;
  int rank, matrices, width;
};

struct Params {
  const void* x;
  const int *gather, *order, *ids;
  Factors halves[2];  // If the halves share an adapter, the second has no `a`, and its `b` starts at the up half.
  FloatArray rows, out;
  ActivationFunction function;
  int x_rows, slots, k, columns, experts, choices;
  bool activates, gated, next_overlaps;
};

// Leaves `x @ a` in `narrow`. The threads read `a` as one run, in strides that keep each on the same eight ranks.
template <class Element, bool kRankInEights>
CUTLASS_DEVICE void narrow_row(const Element* x, const Eight<Element>* a, int k, int rank, float* narrow) {
  __shared__ float parts[8 * kThreads];
  // With other ranks, a chunk of eight meets several elements of `x`, which take registers.
  constexpr int kInputs = kRankInEights ? 1 : 8, kCount = kRankInEights ? kBatch : kBatch / 2;
  const int threads = kThreads / rank * rank, chunks = k / 8 * rank, k_stride = 8 * threads / rank;
  int own_k[kInputs];
  CUTLASS_PRAGMA_UNROLL
  for (int j = 0; j < kInputs; ++j) own_k[j] = (8 * threadIdx.x + j) / rank;
  float sums[8] = {};
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = threadIdx.x; threadIdx.x < threads && first < chunks; first += kCount * threads) {
    // Past the end, a thread loads its first chunk again, and multiplies that by 0.
    Eight<Element> loaded[kCount];
    float inputs[kCount][kInputs];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const bool exists = first + i * threads < chunks;
      loaded[i] = a[unsigned(exists ? first + i * threads : first)];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kInputs; ++j) {
        inputs[i][j] = exists ? float(x[unsigned(own_k[j])]) : 0.f;
        own_k[j] += k_stride;
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8 * kCount; ++i)
      sums[i % 8] = fmaf(inputs[i / 8][i % kInputs], loaded[i / 8][i % 8], sums[i % 8]);
  }
  CUTLASS_PRAGMA_UNROLL
  for (int j = 0; j < 8; ++j) parts[8 * threadIdx.x + j] = sums[j];
  __syncthreads();
  if (threadIdx.x < threads) {
    float sum = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < 8; ++j) sum += parts[threadIdx.x + j * threads];
    parts[threadIdx.x] = sum;
  }
  __syncthreads();
  if (threadIdx.x < rank) {
    float sum = 0;
    for (int i = threadIdx.x; i < threads; i += rank) sum += parts[i];
    narrow[threadIdx.x] = sum;
  }
  __syncthreads();
}

template <class Element, bool kRankInEights>
__global__ void __launch_bounds__(kThreads, 2) adapt_kernel(const __grid_constant__ Params p) {
  __shared__ float narrow[2][AdaptRows::kMaxRank];
  const int64_t row = blockIdx.x;
  const int slot = p.order[row], source = p.gather ? p.gather[row] : row,
            id = in_range(slot, p.slots) ? p.ids[slot] : -1;
  const bool is_live = id >= 0 && id / p.choices < p.experts && in_range(source, p.x_rows);
  const int64_t matrix = is_live ? int64_t{id % p.choices} * p.experts + id / p.choices : INT_MAX;

  // 1. Multiply by `a`, while the product that gives `rows` ends.
  CUTLASS_PRAGMA_NO_UNROLL
  for (int half = 0; half <= p.gated; ++half) {
    const Factors& own = p.halves[half];
    if (matrix >= own.matrices || !own.a) continue;
    narrow_row<Element, kRankInEights>(static_cast<const Element*>(p.x) + int64_t{source} * p.k,
                                       reinterpret_cast<const Eight<Element>*>(own.a) + matrix * (p.k / 8 * own.rank),
                                       p.k, own.rank, narrow[half]);
  }
  pdl_wait(p.next_overlaps);

  // 2. Multiply by `b`. A thread takes eight columns, and its neighbour the same ones of the up half.
  const int half = threadIdx.x & p.gated;
  const Factors own = half ? p.halves[1] : p.halves[0];
  const int rank = matrix < own.matrices ? own.rank : 0;
  const float* own_narrow = narrow[own.a ? half : 0];
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = 0; first < p.columns; first += 8 * kThreads >> p.gated) {
    const int column = first + 8 * (threadIdx.x >> p.gated);
    float sums[8] = {};
    if (is_live && column < p.columns) {
      const int64_t index = ((row << p.gated) + half) * p.columns + column;
      const float4 low = p.rows.load4<Element>(index), high = p.rows.load4<Element>(index + 4);
      const auto* b = reinterpret_cast<const Eight<Element>*>(own.b) + (matrix * rank * own.width + column) / 8;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int r = 0; r < rank; r += kBatch) {
        Eight<Element> loaded[kBatch];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          loaded[i] = b[unsigned(kRankInEights || r + i < rank ? r + i : r) * (own.width / 8)];
        }
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float factor = kRankInEights || r + i < rank ? own_narrow[r + i] : 0.f;
          CUTLASS_PRAGMA_UNROLL
          for (int j = 0; j < 8; ++j) sums[j] = fmaf(factor, loaded[i][j], sums[j]);
        }
      }
      const float given[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) sums[j] += given[j];
    }
    if (p.activates) {
      float up[8];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) up[j] = p.gated ? __shfl_xor_sync(kAllLanes, sums[j], 1) : 1.f;
      p.function.apply(sums, [&](int j) { return up[j]; });
    }
    if (half || column >= p.columns) continue;
    for (int j : {0, 4}) {
      p.out.store4<Element>(row * p.columns + column + j, {sums[j], sums[j + 1], sums[j + 2], sums[j + 3]});
    }
  }
}

Factors factors_of(const AdaptRows& problem, const Tensor& a, const Tensor& b, int64_t width) {
  require(bool(a) == bool(b), "an adapter needs both its factors");
  expect(a, {problem.x.dtype}, {kAnyLength, problem.x.columns(), kAnyLength});
  expect(b, {problem.x.dtype}, {a.matrices(), a.columns(), width});
  if (a.size() == 0) return {};
  require(a.columns() <= AdaptRows::kMaxRank && a.columns() * std::max(a.rows(), width) <= INT_MAX,
          "this adapter's rank is too high");
  return {a.as<char>(), b.as<char>(), int(a.columns()), int(a.matrices()), int(width)};
}

}  // namespace

void launch(Stream stream, const AdaptRows& problem) {
  const bool gated = problem.activation && problem.activation->gated;
  const int64_t m = problem.out.rows(), columns = problem.out.columns(), width = columns << gated;
  const DType element = problem.x.dtype;
  expect(problem.x, {element}, {kAnyLength, kAnyLength});
  for (const Tensor& index : {problem.gather, problem.order}) expect(index, {DType::kInt32}, {m});
  expect(problem.ids, {DType::kInt32}, {kAnyLength, kAnyLength});
  expect(problem.rows, {element, DType::kFloat32}, {m, width});
  expect(problem.out, {element, DType::kFloat32}, {m, columns});
  require(problem.choices > 0 && (problem.x.columns() | columns) % 8 == 0, "adapted rows must be multiples of 8 long");
  require(problem.is_pair ? gated : !problem.a_up, "only the halves of a gated pair have adapters of their own");
  if (problem.out.size() == 0) return;

  Params params{.x = problem.x.data,
                .gather = problem.gather.as<int>(),
                .order = problem.order.as<int>(),
                .ids = problem.ids.as<int>(),
                .halves = {factors_of(problem, problem.a, problem.b, problem.is_pair ? columns : width),
                           factors_of(problem, problem.a_up, problem.b_up, columns)},
                .rows = problem.rows,
                .out = problem.out,
                .function = problem.activation ? ActivationFunction(*problem.activation) : ActivationFunction(),
                .x_rows = int(problem.x.rows()),
                .slots = int(problem.ids.size()),
                .k = int(problem.x.columns()),
                .columns = int(columns),
                .experts = problem.experts,
                .choices = problem.choices,
                .activates = bool(problem.activation),
                .gated = gated,
                .next_overlaps = stream.next_overlaps};
  if (const Factors& both = params.halves[0]; gated && !problem.is_pair && both.b) {
    params.halves[1] = {nullptr, both.b + 2 * columns, both.rank, both.matrices, both.width};
  }
  with_element(element, [&]<class Element>(Element) {
    const bool in_eights = (params.halves[0].rank | params.halves[1].rank) % 8 == 0;
    const auto kernel = in_eights ? adapt_kernel<Element, true> : adapt_kernel<Element, false>;
    leave_room_for_next(stream, reinterpret_cast<const void*>(kernel));
    enqueue(stream, "launching the adapters of a few rows", kernel, {.blocks = m, .threads = kThreads, .waits = true},
            params);
  });
}

}  // namespace jax_cutlass::adapters
