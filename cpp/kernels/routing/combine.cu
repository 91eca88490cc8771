// Sums rows in a fixed order, and fills the rows that a scatter missed. A thread takes 8 columns of one row.

#include "kernels/common/contract.h"
#include "kernels/common/element.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kThreads = 256;
constexpr int kColumnsPerThread = 8;
// Loads in flight for each thread. The sum itself is sequential.
constexpr int kBatch = 4;

struct Params {
  const void* rows;
  const int* position;
  const int* segments;
  const float* gates;
  const float* beta;
  const uint8_t* written;
  FloatArray c, out;
  int num_sources, slots_per_row, columns;
  int64_t num_threads;
};

// Eight adjacent values of a row, as they lie in memory.
template <class Source>
struct alignas(16) Vector {
  uint32_t words[kColumnsPerThread * sizeof(Source) / 4];

  CUTLASS_DEVICE float4 half(int which) const {
    if constexpr (std::is_same_v<Source, float>) {
      return reinterpret_cast<const float4*>(words)[which];
    } else {
      float2 low = unpack<Source>(words[2 * which]), high = unpack<Source>(words[2 * which + 1]);
      return {low.x, low.y, high.x, high.y};
    }
  }
};

template <class Element, class Source>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Params params) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= params.num_threads) return;
  const int threads_per_row = params.columns / kColumnsPerThread;
  const int row = thread / threads_per_row, column = thread % threads_per_row * kColumnsPerThread;
  if (params.written && params.written[row]) return;

  const int64_t begin = params.segments ? params.segments[row] : int64_t(row) * params.slots_per_row;
  const int64_t end = params.segments ? params.segments[row + 1] : begin + params.slots_per_row;
  float4 sums[2] = {};
  for (int64_t first = begin; first < end; first += kBatch) {
    Vector<Source> terms[kBatch] = {};
    float gates[kBatch] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int source = first + i < end ? params.position[first + i] : -1;
      if (!in_range(source, params.num_sources)) continue;
      const Source* values = static_cast<const Source*>(params.rows) + int64_t(source) * params.columns + column;
      terms[i] = *reinterpret_cast<const Vector<Source>*>(values);
      gates[i] = params.gates ? params.gates[first + i] : 1.f;
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      for (int half : {0, 1}) sums[half] = axpy(gates[i], terms[i].half(half), sums[half]);
    }
  }

  const int64_t index = thread * kColumnsPerThread;
  if (const float beta = params.c ? value_or(params.beta, 1.f) : 0.f; beta != 0) {
    for (int half : {0, 1}) sums[half] = axpy(beta, params.c.load4<Element>(index + 4 * half), sums[half]);
  }
  for (int half : {0, 1}) params.out.store4<Element>(index + 4 * half, sums[half]);
}

// `params` has all but what `rows`, `c` and `out` give. Those that are not float32 share one 16-bit type.
void run(Stream stream, Params params, const Tensor& rows, const Tensor& c, const Tensor& out) {
  require(out.columns() % kColumnsPerThread == 0, "rows to combine must be a multiple of 8 long");
  params.rows = rows.data;
  params.c = c;
  params.out = out;
  params.columns = out.columns();
  params.num_threads = out.size() / kColumnsPerThread;
  if (params.num_threads == 0) return;

  const bool any_float16 = rows.dtype == DType::kFloat16 || c.dtype == DType::kFloat16 || out.dtype == DType::kFloat16;
  const DType element = any_float16 ? DType::kFloat16 : DType::kBFloat16;
  expect(rows, {element, DType::kFloat32}, {kAnyLength, out.columns()});
  expect_aligned(rows);
  for (const Tensor& matrix : {c, out}) {
    expect(matrix, {element, DType::kFloat32}, {out.rows(), out.columns()});
    expect_aligned_fours(matrix);
  }
  with_element(element, [&]<class Element>(Element) {
    auto kernel = rows.dtype == DType::kFloat32 ? combine_kernel<Element, float> : combine_kernel<Element, Element>;
    kernel<<<ceil_div<int64_t>(params.num_threads, kThreads), kThreads, 0, stream.handle>>>(params);
  });
  check_cuda(cudaGetLastError(), "launching the combine kernel");
}

}  // namespace

void launch(Stream stream, const Combine& problem) {
  const int64_t rows = problem.segments ? 1 : problem.out.rows();
  const int64_t slots = problem.segments ? problem.rows.rows() : problem.position.columns();
  expect(problem.position, {DType::kInt32}, {rows, slots});
  expect(problem.gates, {DType::kFloat32}, {rows, slots});
  expect(problem.segments, {DType::kInt32}, {problem.out.rows() + 1});
  expect(problem.beta, {DType::kFloat32}, {});
  run(stream,
      {.position = problem.position.as<int>(),
       .segments = problem.segments.as<int>(),
       .gates = problem.gates.as<float>(),
       .beta = problem.beta.as<float>(),
       .num_sources = int(problem.rows.rows()),
       .slots_per_row = int(problem.position.columns())},
      problem.rows, problem.c, problem.out);
}

void launch(Stream stream, const Fill& problem) {
  run(stream, {.beta = problem.beta.as<float>(), .written = problem.written.as<uint8_t>()}, {}, problem.c, problem.out);
}

}  // namespace jax_cutlass
