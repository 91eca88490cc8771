// Sums rows in a fixed order, and fills the rows that a scatter missed. A thread takes 8 columns of one row.

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/eight.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kThreads = 256;
constexpr int kColumnsPerThread = 8;
// Each thread has so many loads in flight, but the sum itself is sequential.
constexpr int kBatch = 4;
// At the end of a short layer only latency counts, so the kernel finds so many rows before its PDL wait.
// They are enough for ten experts and a shared one.
constexpr int kEarlyBatch = 11;
constexpr int kRun = 128;  // So many slots make a row of `partials`.

struct Params {
  const void* rows;
  const int* position;
  const int* segments;
  const float* gates;
  const float* beta;
  const uint8_t* written;
  const int* keys;
  float* partials;
  FloatArray residual, shared;
  const float* shared_gates;
  FloatArray c, out;
  int num_sources, unsorted_experts, slots_per_row, columns, num_rows;
  int64_t num_threads;
  bool next_overlaps;
};

// Adds, in order, `row(i)` times `gate(i)` for each `i` in `[begin, end)` whose row is not null.
template <class Source, bool kIsEarly = false, class Row, class Gate>
CUTLASS_DEVICE void add_rows(const Params& params, int64_t begin, int64_t end, float4 (&sums)[2], Row row, Gate gate) {
  constexpr int kCount = kIsEarly ? kEarlyBatch : kBatch;
  for (int64_t first = begin; first < end; first += kCount) {
    const Source* rows[kCount];
    float gates[kCount];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      rows[i] = first + i < end ? row(first + i) : nullptr;
      gates[i] = first + i < end ? gate(first + i) : 0.f;
    }
    if (kIsEarly) pdl_wait(params.next_overlaps);
    Eight<Source> terms[kCount] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (rows[i]) terms[i] = *reinterpret_cast<const Eight<Source>*>(rows[i]);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      for (int half : {0, 1}) sums[half] = axpy(rows[i] ? gates[i] : 0.f, terms[i].half(half), sums[half]);
    }
  }
}

template <class Source, bool kIsEarly = false>
CUTLASS_DEVICE void add_slots(const Params& params, int64_t begin, int64_t end, int column, float4 (&sums)[2],
                              int token = 0) {
  // The early kernel takes the shared expert's row as one more slot, which spares it a trip to memory.
  const auto is_shared = [&](int64_t slot) { return kIsEarly && slot == end; };
  auto row = [&](int64_t slot) -> const Source* {
    if (is_shared(slot))
      return static_cast<const Source*>(params.shared.data) + int64_t(token) * params.columns + column;
    int source = params.position[slot];
    if (params.unsorted_experts) source = in_range(source, params.unsorted_experts) ? slot : -1;
    if (!in_range(source, params.num_sources)) return nullptr;
    return static_cast<const Source*>(params.rows) + int64_t(source) * params.columns + column;
  };
  add_rows<Source, kIsEarly>(params, begin, end + (kIsEarly && params.shared), sums, row, [&](int64_t slot) {
    const float* gates = is_shared(slot) ? params.shared_gates : params.gates;
    return gates ? gates[is_shared(slot) ? token : slot] : 1.f;
  });
}

// Does what `add_slots` does for a scatter's rows. Those that miss L2 are the first to leave it again, so that they do
// not push out the rows that the product left there.
template <class Source>
CUTLASS_DEVICE void add_last_reads(const Params& params, int begin, int end, int column, float4 (&sums)[2]) {
  constexpr int kVectors = sizeof(Eight<Source>) / 16, kCount = 8 / kVectors;
  for (int first = begin; first < end; first += kCount) {
    int sources[kCount];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) sources[i] = first + i < end ? params.position[first + i] : -1;
    Eight<Source> terms[kCount] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (!in_range(sources[i], params.num_sources)) continue;
      const Source* row = static_cast<const Source*>(params.rows) + int64_t(sources[i]) * params.columns + column;
      for (int j = 0; j < kVectors; ++j) {
        reinterpret_cast<uint4*>(&terms[i])[j] = __ldcs(reinterpret_cast<const uint4*>(row) + j);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (const Eight<Source>& term : terms) {
      for (int half : {0, 1}) sums[half] = axpy(1, term.half(half), sums[half]);
    }
  }
}

// Only the runs that `combine_kernel` will read are written.
template <class Source>
__global__ void __launch_bounds__(kThreads) sum_runs_kernel(const Params params, int64_t num_threads) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= num_threads) return;
  const int threads_per_row = params.columns / kColumnsPerThread;
  const int64_t begin = thread / threads_per_row * kRun;
  const int key = params.keys[begin];
  if (key != params.keys[begin + kRun - 1] || !in_range(key, params.num_rows)) return;
  float4 sums[2] = {};
  add_slots<Source>(params, begin, begin + kRun, thread % threads_per_row * kColumnsPerThread, sums);
  for (int half : {0, 1}) reinterpret_cast<float4*>(params.partials)[2 * thread + half] = sums[half];
}

template <class Element, class Source, bool kHasRuns, bool kIsEarly = false>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Params params) {
  if (!kIsEarly) pdl_wait(params.next_overlaps);
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= params.num_threads) return;
  const int threads_per_row = params.columns / kColumnsPerThread;
  const int row = thread / threads_per_row, column = thread % threads_per_row * kColumnsPerThread;
  if (params.written && params.written[row]) return;

  int64_t begin = params.segments ? params.segments[row] : int64_t(row) * params.slots_per_row;
  const int64_t end = params.segments ? params.segments[row + 1] : begin + params.slots_per_row;
  const int64_t index = thread * kColumnsPerThread;
  float4 sums[2] = {};
  if (params.residual) {
    for (int half : {0, 1}) sums[half] = params.residual.load4<Element>(index + 4 * half);
  }
  if (const int64_t first_run = ceil_div<int64_t>(begin, kRun); kHasRuns && first_run < end / kRun) {
    add_slots<Source>(params, begin, first_run * kRun, column, sums);
    auto partial = [&](int64_t run) { return params.partials + run * params.columns + column; };
    add_rows<float>(params, first_run, end / kRun, sums, partial, [](int64_t) { return 1.f; });
    begin = end / kRun * kRun;
  }
  if constexpr (kHasRuns) {
    add_last_reads<Source>(params, begin, end, column, sums);
  } else {
    add_slots<Source, kIsEarly>(params, begin, end, column, sums, row);
  }

  if (!kIsEarly && params.shared) {
    const float gate = params.shared_gates ? params.shared_gates[row] : 1.f;
    for (int half : {0, 1}) sums[half] = axpy(gate, params.shared.load4<Element>(index + 4 * half), sums[half]);
  }
  if (const float beta = params.c ? value_or(params.beta, 1.f) : 0.f; beta != 0) {
    for (int half : {0, 1}) sums[half] = axpy(beta, params.c.load4<Element>(index + 4 * half), sums[half]);
  }
  for (int half : {0, 1}) params.out.store4<Element>(index + 4 * half, sums[half]);
}

// With at most one slot to a row, a thread of `combine_kernel` has one load in flight and the card mostly starts
// blocks. So here it takes `kBatch` rows. All are 16-bit, and there is no `c`.
template <class Element>
__global__ void __launch_bounds__(kThreads) single_slot_kernel(const Params params) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int threads_per_row = params.columns / kColumnsPerThread;
  const int64_t first_row = thread / threads_per_row * kBatch;
  const int column = thread % threads_per_row;

  bool stores[kBatch];
  int sources[kBatch];
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kBatch; ++i) {
    const int64_t row = first_row + i;
    stores[i] = row < params.num_rows && !(params.written && params.written[row]);
    sources[i] = stores[i] && params.slots_per_row ? params.position[row] : -1;
  }
  uint4 terms[kBatch] = {};
  float gates[kBatch] = {};
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kBatch; ++i) {
    if (!in_range(sources[i], params.num_sources)) continue;
    terms[i] = static_cast<const uint4*>(params.rows)[int64_t(sources[i]) * threads_per_row + column];
    gates[i] = params.gates ? params.gates[first_row + i] : 1.f;
  }
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kBatch; ++i) {
    if (!stores[i]) continue;
    auto gated = [&](uint32_t word) {
      const float2 pair = unpack<Element>(word);
      return pack<Element>(fmaf(gates[i], pair.x, 0.f), fmaf(gates[i], pair.y, 0.f));
    };
    const uint4 result = {gated(terms[i].x), gated(terms[i].y), gated(terms[i].z), gated(terms[i].w)};
    static_cast<uint4*>(params.out.data)[(first_row + i) * threads_per_row + column] = result;
  }
}

// After an all-gather most rows have no slot, and a thread of `combine_kernel` would only start and store one zero. So
// here it takes `kSparseRows`. They have `segments` and no other addend, and the result is 16-bit.
constexpr int kSparseRows = 8;
constexpr int64_t kFewestSparseThreads = 1 << 21;

template <class Element, class Source>
__global__ void __launch_bounds__(kThreads) sparse_kernel(const Params params) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int threads_per_row = params.columns / kColumnsPerThread;
  const int64_t first_row = thread / threads_per_row * kSparseRows;
  const int column = thread % threads_per_row * kColumnsPerThread;
  for (int64_t row = first_row; row < first_row + kSparseRows && row < params.num_rows; ++row) {
    float4 sums[2] = {};
    add_slots<Source>(params, params.segments[row], params.segments[row + 1], column, sums);
    const uint4 words = {pack<Element>(sums[0].x, sums[0].y), pack<Element>(sums[0].z, sums[0].w),
                         pack<Element>(sums[1].x, sums[1].y), pack<Element>(sums[1].z, sums[1].w)};
    *reinterpret_cast<uint4*>(static_cast<Element*>(params.out.data) + row * params.columns + column) = words;
  }
}

// `params` has all but what the tensors give. Those that are not float32 share one 16-bit type.
void run(Stream stream, Params params, const Tensor& rows, const Tensor& c, const Tensor& out,
         const Tensor& residual = {}, const Tensor& shared = {}) {
  require(out.columns() % kColumnsPerThread == 0, "rows to combine must be a multiple of 8 long");
  params.rows = rows.data;
  params.next_overlaps = stream.next_overlaps;
  params.residual = residual;
  params.shared = shared;
  params.c = c;
  params.out = out;
  params.columns = out.columns();
  params.num_rows = out.rows();
  params.num_threads = out.size() / kColumnsPerThread;
  if (params.num_threads == 0) return;

  bool any_float16 = false;
  for (const Tensor& matrix : {rows, c, out, residual, shared}) any_float16 |= matrix.dtype == DType::kFloat16;
  const DType element = any_float16 ? DType::kFloat16 : DType::kBFloat16;
  expect(rows, {element, DType::kFloat32}, {kAnyLength, out.columns()});
  for (const Tensor& matrix : {c, out, residual, shared}) {
    expect(matrix, {element, DType::kFloat32}, {out.rows(), out.columns()});
  }
  auto blocks = [](int64_t threads) { return ceil_div<int64_t>(threads, kThreads); };
  const bool has_single_slots = !params.segments && !params.unsorted_experts && params.slots_per_row <= 1 &&
                                !(c || residual || shared) && out.dtype == element && (!rows || rows.dtype == element);
  const bool is_early = stream.overlap == Overlap::kAllButRows && !params.segments && params.slots_per_row > 0 &&
                        (!shared || shared.dtype == rows.dtype);
  const char* action = "launching the combine";
  auto launch_for = [&]<class Element, class Source>(Element, Source) {
    if (has_single_slots) {
      const int64_t threads = ceil_div<int64_t>(out.rows(), kBatch) * (out.columns() / kColumnsPerThread);
      return enqueue(stream, action, single_slot_kernel<Element>, {blocks(threads), kThreads}, params);
    }
    if (params.segments && !params.partials && !(c || residual || shared) && out.dtype == element &&
        rows.rows() < out.rows() && params.num_threads >= kFewestSparseThreads) {
      const int64_t threads = ceil_div<int64_t>(out.rows(), kSparseRows) * (out.columns() / kColumnsPerThread);
      return enqueue(stream, action, sparse_kernel<Element, Source>, {blocks(threads), kThreads}, params);
    }
    if (params.partials) {
      const int64_t threads = params.num_sources / kRun * (out.columns() / kColumnsPerThread);
      enqueue(stream, action, sum_runs_kernel<Source>, {blocks(threads), kThreads}, params, threads);
    }
    const auto kernel = params.partials ? combine_kernel<Element, Source, true>
                        : is_early      ? combine_kernel<Element, Source, false, true>
                                        : combine_kernel<Element, Source, false>;
    enqueue(stream, action, kernel, {.blocks = blocks(params.num_threads), .threads = kThreads, .waits = true}, params);
  };
  with_element(element,
               [&](auto type) { rows.dtype == DType::kFloat32 ? launch_for(type, 0.f) : launch_for(type, type); });
}

}  // namespace

void launch(Stream stream, const Combine& problem) {
  Tensor terms = problem.rows, shared = problem.shared;
  if (problem.rows_end_with_shared) {
    require(!shared && terms.rank == 2 && terms.rows() >= problem.out.rows(),
            "the shared expert's rows must come once");
    shared = terms, shared.dims[0] = problem.out.rows();
    terms.dims[0] -= shared.rows();
    shared.data = terms.as<char>() + terms.bytes();
  }
  const int64_t rows = problem.segments ? 1 : problem.out.rows();
  const int64_t slots = problem.segments ? problem.rows.rows() : problem.position.columns();
  expect(problem.position, {DType::kInt32}, {rows, slots});
  expect(problem.gates, {DType::kFloat32}, {rows, slots});
  expect(problem.segments, {DType::kInt32}, {problem.out.rows() + 1});
  expect(problem.shared_gates, {DType::kFloat32}, {problem.out.rows(), 1});
  expect(problem.beta, {DType::kFloat32}, {});
  require(bool(problem.keys) == bool(problem.partials) && (!problem.keys || (problem.segments && !problem.gates)),
          "summing in two steps needs segments, keys and partials, and takes no gates");
  expect(problem.keys, {DType::kInt32}, {slots});
  expect(problem.partials, {DType::kFloat32}, {slots / kRun, problem.out.columns()});
  run(stream,
      {.position = problem.position.as<int>(),
       .segments = problem.segments.as<int>(),
       .gates = problem.gates.as<float>(),
       .beta = problem.beta.as<float>(),
       .keys = problem.keys.as<int>(),
       .partials = problem.partials.as<float>(),
       .shared_gates = problem.shared_gates.as<float>(),
       .num_sources = int(terms.rows()),
       .unsorted_experts = problem.unsorted_experts,
       .slots_per_row = int(problem.position.columns())},
      terms, problem.c, problem.out, problem.residual, shared);
}

void launch(Stream stream, const Fill& problem) {
  run(stream, {.beta = problem.beta.as<float>(), .written = problem.written.as<uint8_t>()}, {}, problem.c, problem.out);
}

}  // namespace jax_cutlass
