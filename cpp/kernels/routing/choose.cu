// A router's scores and top-k. A warp takes a token, and keeps its experts' ranks in shared memory as integers.

#include "kernels/arch/ptx.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/element.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 2;
constexpr int kMaxExperts = 2048;  // Their scores, ranks and groups fit in 48 KiB.
constexpr uint32_t kOut = 0;       // The key of what is taken or barred

struct Params {
  FloatArray logits;
  const float* bias;
  float* gates;
  int* ids;
  int tokens, experts, top_k, num_groups, top_groups;
  bool is_softmax, normalize;
  float scale;
};

CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }

// Keys are in the order of their numbers, and above `kOut`. NaN counts as infinity.
CUTLASS_DEVICE uint32_t key_of(float rank) {
  const uint32_t bits = rank == rank ? __float_as_uint(rank) : 0x7f800000;
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

CUTLASS_DEVICE float rank_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The first place of the largest key in `[begin, end)`, other than `skipped`.
CUTLASS_DEVICE int find_best(const uint32_t* keys, int begin, int end, int skipped = -1) {
  __syncwarp();
  uint32_t best = kOut, place = end;
  for (int i = begin + lane(); i < end; i += 32) {
    if (const uint32_t key = keys[i]; key > best && i != skipped) best = key, place = i;
  }
  return __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? place : end);
}

CUTLASS_DEVICE int take_best(uint32_t* keys, int count) {
  const int best = find_best(keys, 0, count);
  if (lane() == best % 32) keys[best] = kOut;
  return best;
}

CUTLASS_DEVICE void bar_lesser_groups(const Params& p, uint32_t* keys, uint32_t* group_keys) {
  const int size = p.experts / p.num_groups;
  for (int group = 0, begin = 0; group < p.num_groups; ++group, begin += size) {
    const int first = find_best(keys, begin, begin + size);
    const float second = size > 1 ? rank_of(keys[find_best(keys, begin, begin + size, first)]) : 0.f;
    if (lane() == 0) group_keys[group] = key_of(rank_of(keys[first]) + second);
  }
  for (int i = 0; i < p.top_groups; ++i) take_best(group_keys, p.num_groups);
  __syncwarp();
  for (int i = lane(); i < p.experts; i += 32) {
    if (group_keys[i / size] != kOut) keys[i] = kOut;
  }
}

template <class Element>
__global__ void __launch_bounds__(32 * kWarps) choose_kernel(const Params p) {
  extern __shared__ uint32_t shared[];
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (token >= p.tokens) return;
  uint32_t *keys = shared + threadIdx.x / 32 * (2 * p.experts + p.num_groups), *group_keys = keys + 2 * p.experts;
  float* scores = reinterpret_cast<float*>(keys + p.experts);

  uint32_t largest = kOut;
#pragma unroll 4
  for (int i = lane(); i < p.experts; i += 32) {
    scores[i] = p.logits.load<Element>(token * p.experts + i);
    largest = max(largest, key_of(scores[i]));
  }
  const float shift = rank_of(__reduce_max_sync(kAllLanes, largest));
  float total = 0;
  for (int i = lane(); i < p.experts; i += 32) {
    scores[i] = p.is_softmax ? ptx::exp(scores[i] - shift) : __frcp_rn(1 + ptx::exp(-scores[i]));
    total += scores[i];
  }
  for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
  const float factor = p.is_softmax ? __frcp_rn(total) : 1.f;
  for (int i = lane(); i < p.experts; i += 32) {
    scores[i] = __fmul_rn(scores[i], factor);
    keys[i] = key_of(scores[i] + (p.bias ? p.bias[i] : 0.f));
  }
  if (p.top_groups < p.num_groups) bar_lesser_groups(p, keys, group_keys);

  int* ids = p.ids + token * p.top_k;
  int last = 0;  // This lane's latest choice, which spares a trip to memory
  float chosen = 0;
  for (int j = 0; j < p.top_k; ++j) {
    const int id = take_best(keys, p.experts);
    chosen += scores[id];
    if (lane() == j % 32) ids[j] = last = id;
  }
  for (int j = lane(); j < p.top_k; j += 32) {
    const float score = scores[j + 32 < p.top_k ? ids[j] : last];
    p.gates[token * p.top_k + j] = (p.normalize ? ptx::divide(score, chosen) : score) * p.scale;
  }
}

}  // namespace

void launch(Stream stream, const ChooseExperts& problem) {
  const int tokens = problem.logits.rows(), experts = problem.logits.columns(), top_k = problem.ids.columns();
  const int groups = problem.num_groups;
  expect(problem.logits, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {tokens, experts});
  expect(problem.bias, {DType::kFloat32}, {experts});
  expect(problem.gates, {DType::kFloat32}, {tokens, top_k});
  expect(problem.ids, {DType::kInt32}, {tokens, top_k});
  if (problem.ids.size() == 0) return;
  require(experts <= kMaxExperts, "the router's kernel takes at most 2048 experts");
  require(problem.top_groups > 0 && problem.top_groups <= groups && experts % groups == 0 &&
              top_k <= experts / groups * problem.top_groups,
          "the top groups must be whole, and hold top_k experts");
  const Params params{.logits = problem.logits,
                      .bias = problem.bias.as<float>(),
                      .gates = problem.gates.as<float>(),
                      .ids = problem.ids.as<int>(),
                      .tokens = tokens,
                      .experts = experts,
                      .top_k = top_k,
                      .num_groups = groups,
                      .top_groups = problem.top_groups,
                      .is_softmax = problem.is_softmax,
                      .normalize = problem.normalize,
                      .scale = problem.scale};
  const auto kernel = problem.logits.dtype == DType::kFloat16 ? choose_kernel<Float16> : choose_kernel<BFloat16>;
  kernel<<<ceil_div(tokens, kWarps), 32 * kWarps, kWarps * (2 * experts + groups) * 4, stream.handle>>>(params);
  check_cuda(cudaGetLastError(), "launching the router's kernel");
}

}  // namespace jax_cutlass
