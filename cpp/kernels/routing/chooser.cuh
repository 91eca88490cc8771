// Lets any kernel of a block choose a token's experts for itself, from the parts that `NormAndRouter` left.
#pragma once

#include "kernels/routing/top_k.cuh"

namespace jax_cutlass {

// These limits keep a warp within 64 registers. A whole warp calls each device function.
struct Chooser {
  static constexpr int kMaxExperts = 512, kMaxGroups = 32;

  top_k::Rule rule;
  const float* parts;
  int num_parts, tokens, pitch;

  static Chooser of(const BlockChoice& choice) {
    const Tensor& parts = choice.logit_parts;
    const int pitch = parts.columns(), experts = pitch - choice.has_shared_gate;
    expect(parts, {DType::kFloat32}, {kAnyLength, kAnyLength, kAnyLength});
    require(parts.size() > 0 && parts.size() < 1 << 30 && choice.top_k > 0,
            "a block needs logits, and a positive top_k");
    require(experts <= kMaxExperts && choice.rule.num_groups <= kMaxGroups,
            "a block's kernels take at most 512 experts, in 32 groups");
    return {top_k::Rule::of(choice.rule, experts, choice.top_k), parts.as<float>(), int(parts.matrices()),
            int(parts.rows()), pitch};
  }

  CUTLASS_DEVICE void choose(int token, int* ids, float* gates, bool needs_gates) const {
    if (rule.experts <= 128) return choose<4>(token, ids, gates, needs_gates);
    if (rule.experts <= 256) return choose<8>(token, ids, gates, needs_gates);
    choose<kMaxExperts / 32>(token, ids, gates, needs_gates);
  }

  // Returns the weight of the token's shared expert.
  CUTLASS_DEVICE float shared_gate(int token) const {
    if (pitch == rule.experts) return 1;
    float logit = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int part = top_k::lane(); part < num_parts; part += 32) logit += row(part, token)[rule.experts];
    return top_k::scaled_score(Score::kSigmoid, top_k::warp_sum(logit), 0.f);
  }

 private:
  CUTLASS_DEVICE const float* row(int part, int token) const { return parts + (part * tokens + token) * pitch; }

  template <int kShare>
  CUTLASS_DEVICE void choose(int token, int* ids, float* gates, bool needs_gates) const {
    constexpr int kBatch = kMaxExperts / 32 / kShare;  // So many parts are in flight.
    float logits[kShare] = {};
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < num_parts; first += kBatch) {
      float terms[kBatch][kShare];
      top_k::for_own<kBatch>([&](int n) {
        const float* own = row(first + n, token) + top_k::lane();
        const int left = first + n < num_parts ? rule.experts - top_k::lane() : 0;
        top_k::for_own<kShare>([&](int i) { terms[n][i] = 32 * i < left ? own[32 * i] : 0.f; });
      });
      top_k::for_own<kBatch * kShare>([&](int n) { logits[n % kShare] += terms[n / kShare][n % kShare]; });
    }
    top_k::for_own<kShare>([&](int i) { logits[i] = top_k::is_before(i, rule.experts) ? logits[i] : -INFINITY; });
    top_k::choose<kShare, kMaxGroups / 32>(rule, logits, nullptr, ids, gates, needs_gates);
  }
};

}  // namespace jax_cutlass
