// A router's scores and top-k. A warp takes a token, and keeps its experts' ranks in registers as integers.
#pragma once

#include <cfloat>

#include "kernels/arch/ptx.cuh"
#include "kernels/common/contract.h"
#include "kernels/common/element.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass::top_k {

constexpr int kMaxExperts = 2048;
constexpr uint32_t kOut = 0;  // The key of what is taken or barred

// This is a `ChoiceRule` as the device reads it.
struct Rule {
  const float* bias;
  int experts, top_k, num_groups, top_groups;
  Score score;
  bool normalize, groups_rank_by_best;
  float scale;

  static Rule of(const ChoiceRule& rule, int experts, int top_k) {
    const int groups = rule.num_groups;
    expect(rule.bias, {DType::kFloat32}, {experts});
    require(experts <= kMaxExperts, "the router's kernel takes at most 2048 experts");
    require(rule.top_groups > 0 && rule.top_groups <= groups && experts % groups == 0 &&
                top_k <= experts / groups * rule.top_groups,
            "the top groups must be whole, and hold top_k experts");
    return {rule.bias.as<float>(),    experts,   top_k, groups, rule.top_groups, rule.score, rule.normalize,
            rule.groups_rank_by_best, rule.scale};
  }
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

// Returns `place - lane()`. If the compiler saw that, it would keep `32 * i + lane()` in a register for every `i`.
CUTLASS_DEVICE int from_lane(int place) {
  int distance = place - lane();
  asm("" : "+r"(distance));
  return distance;
}

// These tell whether this lane's `i`th element is at `place`, before `end`, or among the `count` from `first` on.
CUTLASS_DEVICE bool is_at(int i, int place) { return 32 * i == from_lane(place); }
CUTLASS_DEVICE bool is_before(int i, int end) { return 32 * i < from_lane(end); }
CUTLASS_DEVICE bool is_among(int i, int first, int count) { return in_range(32 * i - from_lane(first), count); }

// Returns the first place of the largest key, which is then out.
template <int kShare>
CUTLASS_DEVICE int take_best(uint32_t (&keys)[kShare]) {
  uint32_t best = kOut, own = 0;
  for_own<kShare>([&](int i) { own = keys[i] > best ? i : own, best = max(best, keys[i]); });
  const bool is_best = best == __reduce_max_sync(kAllLanes, best);
  const int taken = __reduce_min_sync(kAllLanes, is_best ? 32 * own + lane() : kMaxExperts);
  for_own<kShare>([&](int i) { keys[i] = is_at(i, taken) ? kOut : keys[i]; });
  return taken;
}

// Returns the place of the `lane`th largest key, for up to 32 of them, or -1 everywhere if any of those ties. A round
// takes half the time of `take_best`. `places` is the warp's own scratch.
template <int kShare>
CUTLASS_DEVICE int best_if_distinct(const uint32_t (&keys)[kShare], int count, int* places) {
  uint32_t left[kShare];
  int ranks[kShare], taken = 0;
  for_own<kShare>([&](int i) { left[i] = keys[i], ranks[i] = -1; });
  CUTLASS_PRAGMA_NO_UNROLL
  for (int rank = 0; rank < count; ++rank) {
    uint32_t best = kOut;
    for_own<kShare>([&](int i) { best = max(best, left[i]); });
    best = __reduce_max_sync(kAllLanes, best);
    for_own<kShare>(
        [&](int i) { ranks[i] = left[i] == best ? rank : ranks[i], left[i] = left[i] == best ? kOut : left[i]; });
  }
  for_own<kShare>([&](int i) { taken += ranks[i] >= 0; });
  if (__reduce_add_sync(kAllLanes, taken) != count) return -1;
  for_own<kShare>([&](int i) {
    if (ranks[i] >= 0) places[ranks[i]] = 32 * i + lane();
  });
  __syncwarp();
  return lane() < count ? places[lane()] : -1;
}

// A group ranks by its best expert, or by the sum of its best two.
template <int kGroupShare, int kShare>
CUTLASS_DEVICE void bar_lesser_groups(const Rule& p, uint32_t (&keys)[kShare]) {
  const int size = p.experts / p.num_groups;
  uint32_t group_keys[kGroupShare] = {};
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
    for_own<kGroupShare>([&](int i) { group_keys[i] = is_at(i, group) ? key : group_keys[i]; });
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

// CUDA's own reciprocal and root call a slow path, around which a block's kernels would spill. This is the former's
// fast path, for `x` of at least 1.
CUTLASS_DEVICE float reciprocal(float x) {
  x = ptx::min_or_nan(x, 0x1p126f);
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fmaf(estimate, fmaf(-x, estimate, 1.f), estimate);
}

CUTLASS_DEVICE float square_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Returns log(1 + e) / e for e in [0, 1], from the series of atanh, which needs no special case at 0.
CUTLASS_DEVICE float log1p_ratio(float e) {
  const float inverse = reciprocal(2 + e), z = e * inverse;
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
  if (score == Score::kSigmoid) return ptx::exp(exponent) * reciprocal(1 + e);
  const float ratio = log1p_ratio(e);
  return ptx::exp(exponent / 2) * square_root(logit < 0 ? ratio : fmaf(e, ratio, logit));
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
CUTLASS_DEVICE void write_gates(const Rule& p, float* gates, float last, Denominator denominator) {
  float sum = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane(); j < p.top_k; j += 32) {
    const bool is_last = j + 32 >= p.top_k;
    const float score = scaled_score(p.score, is_last ? last : gates[j], denominator.largest);
    sum += score;
    if (is_last) last = score;
    if (!is_last) gates[j] = score;
  }
  const float total = p.normalize ? warp_sum(sum) : denominator.total;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane(); j < p.top_k; j += 32) {
    gates[j] = total == 0 ? 0.f : ptx::divide(j + 32 >= p.top_k ? last : gates[j], total) * p.scale;
  }
}

// Writes one token's `ids` and `gates`. Entry `j` of each comes from lane `j % 32`. The logits
// past the last expert's are -infinity, and there are at most `32 * kGroupShare` groups. `kHurries` is for a
// `top_k` of up to 32 with `ids` in shared memory, and trades registers for latency.
template <int kShare, int kGroupShare = kShare, bool kHurries = false>
CUTLASS_DEVICE void choose(const Rule& p, const float (&logits)[kShare], const int* given_ids, int* ids, float* gates) {
  const auto exists = [&](int i) { return is_before(i, p.experts); };
  float biases[kShare];
  const auto load_biases = [&] {
    const int count = p.bias ? p.experts : 0;
    for_own<kShare>([&](int i) { biases[i] = is_before(i, count) ? (p.bias + lane())[32 * i] : 0.f; });
  };
  constexpr bool kLoadsEarly = kShare <= 8;  // More would have no registers to wait in.
  if (kLoadsEarly) load_biases();
  uint32_t keys[kShare] = {};

  // Scores can round to one float where their logits differ, so they rank only what logits cannot.
  const bool has_groups = p.top_groups < p.num_groups, ranks_scores = !given_ids && (p.bias || has_groups);
  Denominator denominator;
  if (p.score == Score::kSoftmax && (ranks_scores || !p.normalize)) denominator = softmax_denominator(logits);
  if (ranks_scores) {
    const float factor = reciprocal(denominator.total);
    float scores[kShare];
    const auto rank_by = [&](auto score_of) { for_own<kShare>([&](int i) { scores[i] = score_of(logits[i]); }); };
    if (p.score == Score::kSoftmax) {
      // Unless this is opaque, the compiler keeps the denominator's exponentials, a register for each.
      const float largest = __uint_as_float(ptx::opaque(__float_as_uint(denominator.largest)));
      rank_by([&](float logit) { return scaled_score(Score::kSoftmax, logit, largest); });
    } else if (p.score == Score::kSigmoid) {
      rank_by([](float logit) { return reciprocal(1 + ptx::exp(-logit)); });
    } else {
      rank_by([](float logit) { return scaled_score(Score::kSqrtSoftplus, logit, 0.f); });
    }
    if (!kLoadsEarly) load_biases();
    for_own<kShare>([&](int i) { keys[i] = exists(i) ? key_of(__fmul_rn(scores[i], factor) + biases[i]) : kOut; });
    if (has_groups) bar_lesser_groups<kGroupShare>(p, keys);
  }
  if (!p.bias) {
    for_own<kShare>([&](int i) { keys[i] = (ranks_scores ? keys[i] != kOut : exists(i)) ? key_of(logits[i]) : kOut; });
  }

  // Each lane takes one of 32 choices, and only then fetches its logit.
  uint32_t largest = key_of(-FLT_MAX);
  float last = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = 0; first < p.top_k; first += 32) {
    const int own = first + lane();
    int id = given_ids && own < p.top_k ? given_ids[own] : -1;
    if constexpr (kHurries) id = best_if_distinct(keys, p.top_k, ids);
    const bool is_known = given_ids || (kHurries && __any_sync(kAllLanes, id >= 0));
    CUTLASS_PRAGMA_NO_UNROLL
    for (int j = first, end = is_known ? first : min(first + 32, p.top_k); j < end; ++j) {
      const int taken = take_best(keys);
      id = own == j ? taken : id;
    }
    if (own < p.top_k) ids[own] = id;
    float logit = -INFINITY;
    for_own<kShare>([&](int i) {
      const float held = __shfl_sync(kAllLanes, logits[i], id & 31);
      logit = id >> 5 == i ? held : logit;
    });
    largest = max(largest, __reduce_max_sync(kAllLanes, key_of(logit)));
    if (own + 32 < p.top_k) gates[own] = logit;
    if (own < p.top_k) last = logit;
  }
  write_gates(p, gates, last, p.normalize ? Denominator{.largest = rank_of(largest)} : denominator);
}

}  // namespace jax_cutlass::top_k
