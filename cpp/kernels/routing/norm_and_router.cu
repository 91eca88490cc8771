// The RMS norm and the router's product of a few tokens. Only latency counts, so every load is issued before any is
// used. A block takes 512 rows by 16 columns of the weight, and finds its tokens' norms for itself.

#include <cutlass/fast_math.h>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/eight.cuh"
#include "kernels/formats/fp8_quantize.cuh"
#include "kernels/routing/prefetch.cuh"
#include "kernels/routing/top_k.cuh"

namespace jax_cutlass {
namespace {

constexpr int kThreads = NormAndRouter::kDepth, kWarps = kThreads / 32;
constexpr int kColumns = 16, kOwnRows = kColumns;  // A thread takes so many rows of one column.
constexpr int kBatch = 4;                          // Each thread has so many loads of a norm's row in flight.

struct Params {
  const void* x;
  FloatArray weight, norm, logit_bias, shared_gate;
  void* normalized;
  uint8_t* values;
  float *scales, *parts;
  int tokens, h, experts;
  cutlass::FastDivmod strips;  // The shared gate is a strip of its own, the last.
  float inverse_h, epsilon;
  bool next_overlaps;
  Prefetcher prefetch;  // It has a part for each block.
};

// A load from a `FloatArray` comes in these two steps, so that a thread need not wait for the number until it uses it.
CUTLASS_DEVICE uint32_t load_bits(const FloatArray& array, int index) {
  return array.is_float32 ? static_cast<const uint32_t*>(array.data)[index]
                          : static_cast<const uint16_t*>(array.data)[index];
}

template <class Element>
CUTLASS_DEVICE float from_bits(const FloatArray& array, uint32_t bits) {
  return array.is_float32 ? __uint_as_float(bits) : unpack<Element>(bits).x;
}

// Returns the factor that normalizes token `first + lane % kTokens`. Every block adds in the same order.
template <class Element, int kTokens>
CUTLASS_DEVICE float norm_factor(const Params& p, int first) {
  constexpr int kSharers = kThreads / kTokens;
  __shared__ float squares[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, token = min(first + warp % kTokens, p.tokens - 1);
  const auto* row = static_cast<const Eight<Element>*>(p.x) + int64_t{token} * (p.h / 8);
  float sum = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int start = warp / kTokens * 32 + lane; start < p.h / 8; start += kBatch * kSharers) {
    Eight<Element> eights[kBatch] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (start + i * kSharers < p.h / 8) eights[i] = row[start + i * kSharers];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i > 0 && start + i * kSharers >= p.h / 8) break;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) sum = fmaf(eights[i][j], eights[i][j], sum);
    }
  }
  sum = top_k::warp_sum(sum);
  if (lane == 0) squares[warp] = sum;
  __syncthreads();
  sum = squares[lane % kWarps];
  for (int distance = kTokens; distance < kWarps; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return ptx::divide(1.f, top_k::square_root(fmaf(sum, p.inverse_h, p.epsilon)));
}

// Writes a block's part of the rows in FP8. A warp takes 128 numbers of one token.
template <int kTokens>
CUTLASS_DEVICE void quantize_rows(const Params& p, const float (&rows)[kThreads][kTokens], int first) {
  constexpr int kBlocks = kThreads / kFp8Block;
  static_assert(kBlocks * kTokens <= kWarps);
  const int t = threadIdx.x / 32 / kBlocks, own = 4 * threadIdx.x % kThreads, k = blockIdx.y * kThreads + own;
  if (t >= kTokens || first + t >= p.tokens) return;
  const float a = rows[own][t], b = rows[own + 1][t], c = rows[own + 2][t], d = rows[own + 3][t];
  const uint32_t largest = max(max(magnitude(a), magnitude(b)), max(magnitude(c), magnitude(d)));
  const float scale = scale_for(__reduce_max_sync(kAllLanes, largest)), inverse = inverse_of(scale);
  if (k >= p.h) return;
  *reinterpret_cast<uint32_t*>(p.values + int64_t{first + t} * p.h + k) =
      to_fp8(a * inverse, b * inverse) | to_fp8(c * inverse, d * inverse) << 16;
  if (k % kFp8Block == 0) p.scales[k / kFp8Block * p.tokens + first + t] = scale;
}

template <class Element, int kTokens>
__global__ void __launch_bounds__(kThreads, 2) norm_and_router_kernel(const __grid_constant__ Params p) {
  __shared__ __align__(16) float rows[kThreads][kTokens];
  __shared__ float sums[kWarps][kTokens * kColumns];
  pdl_wait(p.next_overlaps);
  int strip;
  const int first = p.strips.divmod(strip, blockIdx.x) * kTokens, part = blockIdx.y;
  const bool is_gate = strip * kColumns >= p.experts;
  const FloatArray weight = is_gate ? p.shared_gate : p.weight;
  const int width = is_gate ? 1 : p.experts, column = (is_gate ? 0 : strip * kColumns) + threadIdx.x % kColumns;

  // 1. Start the loads.
  const int own_row = threadIdx.x / kColumns * kOwnRows, weight_row = part * kThreads + own_row;
  const int rows_left = column < width ? p.h - weight_row : 0;  // This is a multiple of 8.
  uint32_t weights[kOwnRows] = {};
  const auto load_weights = [&]<class Bits>(Bits) {
    const Bits* source = static_cast<const Bits*>(weight.data) + int64_t{weight_row} * width + column;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const char* own = ptx::offset_now(reinterpret_cast<const char*>(source), width, i * sizeof(Bits));
      if (i / 8 * 8 < rows_left) weights[i] = *reinterpret_cast<const Bits*>(own);
    }
  };
  weight.is_float32 ? load_weights(uint32_t{}) : load_weights(uint16_t{});
  const int k = part * kThreads + threadIdx.x;
  const uint32_t norm = p.norm && k < p.h ? load_bits(p.norm, k) : 0;
  const uint32_t bias = p.logit_bias && part == 0 && !is_gate && column < width ? load_bits(p.logit_bias, column) : 0;
  const auto exists = [&](int t) { return k < p.h && first + t < p.tokens; };
  const auto index = [&](int t) { return int64_t{first + t} * p.h + k; };
  uint32_t x[kTokens];
  CUTLASS_PRAGMA_UNROLL
  for (int t = 0; t < kTokens; ++t) x[t] = exists(t) ? static_cast<const uint16_t*>(p.x)[index(t)] : 0;

  // 2. Normalize this block's part of the rows.
  if (p.norm) {
    const float factors = norm_factor<Element, kTokens>(p, first);
    CUTLASS_PRAGMA_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const float unit = unpack<Element>(x[t]).x * __shfl_sync(kAllLanes, factors, t);
      x[t] = exists(t) ? pack<Element>(unit * from_bits<Element>(p.norm, norm), 0.f) : 0;
      if (exists(t) && strip == 0) static_cast<uint16_t*>(p.normalized)[index(t)] = x[t];
    }
  }
  CUTLASS_PRAGMA_UNROLL
  for (int t = 0; t < kTokens; ++t) rows[threadIdx.x][t] = unpack<Element>(x[t]).x;
  __syncthreads();
  if (threadIdx.x == kThreads - 1) p.prefetch(blockIdx.y * gridDim.x + blockIdx.x);
  if (p.values && strip == 0) quantize_rows(p, rows, first);

  // 3. Multiply, and add up the warps' sums.
  float own[kTokens] = {};
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const float value = from_bits<Element>(weight, weights[i]);
    CUTLASS_PRAGMA_UNROLL
    for (int t = 0; t < kTokens; ++t) own[t] = fmaf(rows[own_row + i][t], value, own[t]);
  }
  CUTLASS_PRAGMA_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    own[t] += __shfl_xor_sync(kAllLanes, own[t], kColumns);
    if (threadIdx.x % 32 < kColumns) sums[threadIdx.x / 32][t * kColumns + threadIdx.x % 32] = own[t];
  }
  __syncthreads();
  const int token = first + threadIdx.x / kColumns;
  if (threadIdx.x >= kTokens * kColumns || token >= p.tokens || column >= width) return;
  float sum = 0;
  CUTLASS_PRAGMA_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][threadIdx.x];
  const int64_t row = (int64_t{part} * p.tokens + token) * (p.experts + bool(p.shared_gate));
  p.parts[row + (is_gate ? p.experts : column)] = sum + from_bits<Element>(p.logit_bias, bias);
}

}  // namespace

void launch(Stream stream, const NormAndRouter& problem) {
  const int tokens = problem.x.rows(), h = problem.x.columns(), experts = problem.weight.columns();
  const int parts = ceil_div(h, kThreads), strips = ceil_div(experts, kColumns) + bool(problem.shared_gate);
  const DType element = problem.x.dtype;
  require(problem.x.size() > 0 && h % 8 == 0 && experts > 0 && experts <= top_k::kMaxExperts && tokens <= 16,
          "the norm and the router take 1 to 16 rows that are multiples of 8 long, and 1 to 2048 experts");
  require(bool(problem.norm) == bool(problem.normalized), "a norm and its result go together");
  for (const Tensor& rows : {problem.x, problem.normalized}) expect(rows, {element}, {tokens, h});
  require(bool(problem.values) == bool(problem.scales), "FP8 rows and their scales go together");
  expect(problem.values, {DType::kFloat8E4M3}, {tokens, h});
  expect(problem.scales, {DType::kFloat32}, {ceil_div(h, kFp8Block), tokens});
  expect(problem.weight, {element, DType::kFloat32}, {h, experts});
  for (const Tensor& row : {problem.norm, problem.shared_gate}) expect(row, {element, DType::kFloat32}, {h});
  expect(problem.logit_bias, {element, DType::kFloat32}, {experts});
  expect(problem.logit_parts, {DType::kFloat32}, {parts, tokens, experts + bool(problem.shared_gate)});
  // A token has blocks of its own for as long as the card has room for them.
  const int per_block = int64_t{tokens} * strips * parts <= device_facts(stream.device).multiprocessors ? 1 : 4;
  const int blocks = strips * ceil_div(tokens, per_block);
  const Params params{.x = problem.x.data,
                      .weight = problem.weight,
                      .norm = problem.norm,
                      .logit_bias = problem.logit_bias,
                      .shared_gate = problem.shared_gate,
                      .normalized = problem.normalized.data,
                      .values = problem.values.as<uint8_t>(),
                      .scales = problem.scales.as<float>(),
                      .parts = problem.logit_parts.as<float>(),
                      .tokens = tokens,
                      .h = h,
                      .experts = experts,
                      .strips = strips,
                      .inverse_h = 1.f / h,
                      .epsilon = problem.epsilon,
                      .next_overlaps = stream.next_overlaps,
                      .prefetch = Prefetcher(problem.prefetched, blocks * parts)};
  with_element(element, [&]<class Element>(Element) {
    const auto kernel = per_block == 1 ? norm_and_router_kernel<Element, 1> : norm_and_router_kernel<Element, 4>;
    leave_room_for_next(stream, reinterpret_cast<const void*>(kernel));
    enqueue(stream, "launching the norm and the router", kernel,
            {.blocks = blocks, .threads = kThreads, .blocks_y = parts, .waits = true}, params);
  });
}

}  // namespace jax_cutlass
