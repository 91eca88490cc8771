// A router's scores and top-k. A warp takes a token, and keeps its experts' ranks in registers as integers.

#include "kernels/arch/ptx.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/element.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 2;
constexpr int kMaxExperts = 2048;
constexpr uint32_t kOut = 0;  // The key of what is taken or barred

struct Params {
  const void* logits;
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

// A warp holds an array with the element at `32 * i + lane()` in each lane's `i`th register.
template <int kShare, class Visit>
CUTLASS_DEVICE void for_own(Visit visit) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kShare; ++i) visit(i);
}

// Whether this lane's `i`th element is among the `count` from `first` on.
CUTLASS_DEVICE bool is_among(int i, int first, int count = 1) { return in_range(lane() - first + 32 * i, count); }

// Returns the first place of the largest key, which is then out.
template <int kShare>
CUTLASS_DEVICE int take_best(uint32_t (&keys)[kShare]) {
  uint32_t best = kOut, own = 0;
  for_own<kShare>([&](int i) { own = keys[i] > best ? i : own, best = max(best, keys[i]); });
  const bool is_best = best == __reduce_max_sync(kAllLanes, best);
  const int taken = __reduce_min_sync(kAllLanes, is_best ? 32 * own + lane() : kMaxExperts);
  for_own<kShare>([&](int i) { keys[i] = is_among(i, taken) ? kOut : keys[i]; });
  return taken;
}

// A group ranks by the sum of its best two.
template <int kShare>
CUTLASS_DEVICE void bar_lesser_groups(const Params& p, uint32_t (&keys)[kShare]) {
  const int size = p.experts / p.num_groups;
  uint32_t group_keys[kShare] = {};
  CUTLASS_PRAGMA_NO_UNROLL
  for (int group = 0; group < p.num_groups; ++group) {
    uint32_t best = kOut, next = kOut;
    for_own<kShare>([&](int i) {
      const uint32_t key = is_among(i, group * size, size) ? keys[i] : kOut;
      next = max(next, min(best, key)), best = max(best, key);
    });
    const uint32_t first = __reduce_max_sync(kAllLanes, best);
    const bool has_first = lane() == __ffs(__ballot_sync(kAllLanes, best == first)) - 1;
    const uint32_t second = __reduce_max_sync(kAllLanes, has_first ? next : best);
    const uint32_t key = key_of(rank_of(first) + (size > 1 ? rank_of(second) : 0.f));
    for_own<kShare>([&](int i) { group_keys[i] = is_among(i, group) ? key : group_keys[i]; });
  }
  uint64_t kept = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = 0; j < p.top_groups; ++j) {
    const int first = take_best(group_keys) * size;
    for_own<kShare>([&](int i) { kept |= uint64_t{is_among(i, first, size)} << i; });
  }
  for_own<kShare>([&](int i) { keys[i] = kept >> i & 1 ? keys[i] : kOut; });
}

template <class Logit, int kShare>
__global__ void __launch_bounds__(32 * kWarps) choose_kernel(const Params p) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (token >= p.tokens) return;

  const Logit* logits = static_cast<const Logit*>(p.logits) + token * p.experts + lane();
  const auto exists = [&](int i) { return is_among(i, 0, p.experts); };
  float scores[kShare], biases[kShare];
  for_own<kShare>([&](int i) {
    scores[i] = exists(i) ? float(logits[32 * i]) : -INFINITY;
    biases[i] = exists(i) && p.bias ? (p.bias + lane())[32 * i] : 0.f;
  });
  uint32_t largest = kOut;
  for_own<kShare>([&](int i) { largest = max(largest, key_of(scores[i])); });
  const float shift = rank_of(__reduce_max_sync(kAllLanes, largest));
  float total = 0;
  for_own<kShare>([&](int i) {
    scores[i] = p.is_softmax ? ptx::exp(scores[i] - shift) : __frcp_rn(1 + ptx::exp(-scores[i]));
    total += scores[i];
  });
  for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
  const float factor = p.is_softmax ? __frcp_rn(total) : 1.f;
  uint32_t keys[kShare];
  for_own<kShare>([&](int i) {
    scores[i] = __fmul_rn(scores[i], factor);
    keys[i] = exists(i) ? key_of(scores[i] + biases[i]) : kOut;
  });
  if (p.top_groups < p.num_groups) bar_lesser_groups(p, keys);

  float* gates = p.gates + token * p.top_k;
  float chosen = 0, last = 0;  // This lane's latest score, which spares a trip to memory
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = 0; j < p.top_k; ++j) {
    const int id = take_best(keys);
    float score = 0;
    for_own<kShare>([&](int i) { score = is_among(i, id) ? scores[i] : score; });
    score = __shfl_sync(kAllLanes, score, id % 32);
    chosen += score;
    if (lane() == j % 32) p.ids[token * p.top_k + j] = id, gates[j] = last = score;
  }
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane(); j < p.top_k; j += 32) {
    const float score = j + 32 < p.top_k ? gates[j] : last;
    gates[j] = (p.normalize ? ptx::divide(score, chosen) : score) * p.scale;
  }
}

template <class Logit>
auto kernel_for(int experts) {
  return experts <= 128   ? choose_kernel<Logit, 4>
         : experts <= 256 ? choose_kernel<Logit, 8>
         : experts <= 512 ? choose_kernel<Logit, 16>
                          : choose_kernel<Logit, kMaxExperts / 32>;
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
  const Params params{.logits = problem.logits.data,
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
  const DType dtype = problem.logits.dtype;
  const auto kernel = dtype == DType::kFloat32   ? kernel_for<float>(experts)
                      : dtype == DType::kFloat16 ? kernel_for<Float16>(experts)
                                                 : kernel_for<BFloat16>(experts);
  kernel<<<ceil_div(tokens, kWarps), 32 * kWarps, 0, stream.handle>>>(params);
  check_cuda(cudaGetLastError(), "launching the router's kernel");
}

}  // namespace jax_cutlass
