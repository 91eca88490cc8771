// A router's scores and top-k. A warp takes a token, and keeps its experts' ranks in registers as integers.

#include <cfloat>

#include "kernels/arch/launch.h"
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
  const int* given_ids;
  float* gates;
  int* ids;
  int tokens, experts, top_k, num_groups, top_groups;
  Score score;
  bool normalize, groups_rank_by_best;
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

// A group ranks by its best expert, or by the sum of its best two.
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
    const uint32_t key = key_of(rank_of(first) + (size > 1 && !p.groups_rank_by_best ? rank_of(second) : 0.f));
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

CUTLASS_DEVICE float warp_sum(float value) {
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Returns log(1 + e) / e for e in [0, 1], from the series of atanh, which needs no special case at 0.
CUTLASS_DEVICE float log1p_ratio(float e) {
  const float inverse = __frcp_rn(2 + e), z = e * inverse;
  float series = 0;
  CUTLASS_PRAGMA_UNROLL
  for (int power = 13; power > 0; power -= 2) series = fmaf(series, z * z, 2.f / power);
  return series * inverse;
}

// Returns a logit's score times a factor that depends only on `largest`, which no logit of the same sum exceeds. That
// factor keeps the sum from underflowing, however small the scores are. But for a softmax, it is 1 if `largest` >= 0.
CUTLASS_DEVICE float scaled_score(Score score, float logit, float largest) {
  if (score == Score::kSoftmax) return ptx::exp(logit - largest);
  const float e = ptx::exp(-fabsf(logit)), exponent = fminf(logit, 0.f) - fminf(largest, 0.f);
  if (score == Score::kSigmoid) return ptx::exp(exponent) * __frcp_rn(1 + e);
  const float ratio = log1p_ratio(e);
  return ptx::exp(exponent / 2) * __fsqrt_rn(logit < 0 ? ratio : fmaf(e, ratio, logit));
}

// A score is `scaled_score(score, logit, largest) / total`.
struct Denominator {
  float largest = 0, total = 1;
};

template <int kShare>
CUTLASS_DEVICE Denominator softmax_denominator(const float (&logits)[kShare]) {
  uint32_t key = kOut;
  for_own<kShare>([&](int i) { key = max(key, key_of(logits[i])); });
  const float largest = rank_of(__reduce_max_sync(kAllLanes, key));
  float total = 0;
  for_own<kShare>([&](int i) { total += ptx::exp(logits[i] - largest); });
  return {largest, warp_sum(total)};
}

// The chosen logits lie in `gates`, but each lane keeps its last in a register, which spares a trip to memory.
CUTLASS_DEVICE void write_gates(const Params& p, float* gates, float last, Denominator denominator) {
  float sum = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane(); j < p.top_k; j += 32) {
    const bool is_last = j + 32 >= p.top_k;
    const float score = scaled_score(p.score, is_last ? last : gates[j], denominator.largest);
    gates[j] = score, sum += score;
    if (is_last) last = score;
  }
  const float total = p.normalize ? warp_sum(sum) : denominator.total;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane(); j < p.top_k; j += 32) {
    gates[j] = total == 0 ? 0.f : ptx::divide(j + 32 >= p.top_k ? last : gates[j], total) * p.scale;
  }
}

template <class Logit, int kShare>
__global__ void __launch_bounds__(32 * kWarps) choose_kernel(const Params p) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (token >= p.tokens) return;

  const Logit* row = static_cast<const Logit*>(p.logits) + token * p.experts + lane();
  const auto exists = [&](int i) { return is_among(i, 0, p.experts); };
  float logits[kShare];
  uint32_t keys[kShare];  // They first hold the biases, for which there are no other registers.
  for_own<kShare>([&](int i) {
    logits[i] = exists(i) ? float(row[32 * i]) + 0.f : -INFINITY;  // Adding 0 makes -0 tie with 0.
    keys[i] = exists(i) && p.bias ? __float_as_uint((p.bias + lane())[32 * i]) : 0;
  });

  // Scores can round to one float where their logits differ, so they rank only what logits cannot.
  const bool has_groups = p.top_groups < p.num_groups, ranks_scores = !p.given_ids && (p.bias || has_groups);
  Denominator denominator;
  if (p.score == Score::kSoftmax && (ranks_scores || !p.normalize)) denominator = softmax_denominator(logits);
  if (ranks_scores) {
    const float factor = __frcp_rn(denominator.total);
    const auto rank_by = [&](auto score_of) {
      for_own<kShare>([&](int i) {
        keys[i] = exists(i) ? key_of(__fmul_rn(score_of(logits[i]), factor) + __uint_as_float(keys[i])) : kOut;
      });
    };
    if (p.score == Score::kSoftmax) {
      rank_by([&](float logit) { return scaled_score(Score::kSoftmax, logit, denominator.largest); });
    } else if (p.score == Score::kSigmoid) {
      rank_by([](float logit) { return __frcp_rn(1 + ptx::exp(-logit)); });
    } else {
      rank_by([](float logit) { return scaled_score(Score::kSqrtSoftplus, logit, 0.f); });
    }
    if (has_groups) bar_lesser_groups(p, keys);
  }
  if (!p.bias) {
    for_own<kShare>([&](int i) { keys[i] = (ranks_scores ? keys[i] != kOut : exists(i)) ? key_of(logits[i]) : kOut; });
  }

  float* gates = p.gates + token * p.top_k;
  float largest = -FLT_MAX, last = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = 0; j < p.top_k; ++j) {
    const int id = p.given_ids ? p.given_ids[token * p.top_k + j] : take_best(keys);
    float logit = -INFINITY;
    for_own<kShare>([&](int i) { logit = 32 * i + lane() == id ? logits[i] : logit; });
    logit = __shfl_sync(kAllLanes, logit, id & 31);
    largest = fmaxf(largest, logit);
    if (lane() == j % 32) p.ids[token * p.top_k + j] = id, gates[j] = last = logit;
  }
  write_gates(p, gates, last, p.normalize ? Denominator{.largest = largest} : denominator);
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
  for (const Tensor& ids : {problem.given_ids, problem.ids}) expect(ids, {DType::kInt32}, {tokens, top_k});
  if (problem.ids.size() == 0) return;
  require(experts <= kMaxExperts, "the router's kernel takes at most 2048 experts");
  require(problem.top_groups > 0 && problem.top_groups <= groups && experts % groups == 0 &&
              top_k <= experts / groups * problem.top_groups,
          "the top groups must be whole, and hold top_k experts");
  const Params params{.logits = problem.logits.data,
                      .bias = problem.bias.as<float>(),
                      .given_ids = problem.given_ids.as<int>(),
                      .gates = problem.gates.as<float>(),
                      .ids = problem.ids.as<int>(),
                      .tokens = tokens,
                      .experts = experts,
                      .top_k = top_k,
                      .num_groups = groups,
                      .top_groups = problem.top_groups,
                      .score = problem.score,
                      .normalize = problem.normalize,
                      .groups_rank_by_best = problem.groups_rank_by_best,
                      .scale = problem.scale};
  const DType dtype = problem.logits.dtype;
  const auto kernel = dtype == DType::kFloat32   ? kernel_for<float>(experts)
                      : dtype == DType::kFloat16 ? kernel_for<Float16>(experts)
                                                 : kernel_for<BFloat16>(experts);
  enqueue(stream, "launching the router's kernel", kernel, {ceil_div(tokens, kWarps), 32 * kWarps}, params);
}

}  // namespace jax_cutlass
