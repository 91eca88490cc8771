// Chooses and sorts the experts of up to 16 tokens, in one block with a warp for each. A token takes an expert only
// once, so a word of bits holds each expert's tokens.

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/group_scan.cuh"
#include "kernels/routing/top_k.cuh"

namespace jax_cutlass {
namespace {

constexpr int kMaxTokens = 16, kMaxTopK = 32;
constexpr int kMaxExperts = 512, kMaxGroups = 32;  // These keep a thread within its registers.

struct Params {
  top_k::Rule rule;
  const float* parts;
  int num_parts, part_size, pitch;
  float *gates, *shared_gates;
  int *ids, *tokens, *position, *group_sizes;
  bool next_overlaps;
};

// Chooses from the sum of the parts of this warp's logits. It returns the expert in this lane's slot.
template <int kShare>
CUTLASS_DEVICE int choose(const Params& p, int token) {
  constexpr int kBatch = kMaxExperts / 32 / kShare;  // So many parts are in flight.
  const int lane = top_k::lane(), experts = p.rule.experts, parts = p.num_parts;
  const float* row = p.parts + token * p.pitch;
  float logits[kShare] = {}, shared_logit = 0;
  int first = 0;
  do {
    float terms[kBatch][kShare];
    top_k::for_own<kBatch>([&](int n) {
      const float* own = row + (first + n) * p.part_size + lane;
      const int left = first + n < parts ? experts - lane : 0;
      top_k::for_own<kShare>([&](int i) { terms[n][i] = 32 * i < left ? own[32 * i] : 0.f; });
    });
    if (p.shared_gates && lane < kBatch && first + lane < parts)
      shared_logit += row[(first + lane) * p.part_size + experts];
    top_k::for_own<kBatch * kShare>([&](int n) { logits[n % kShare] += terms[n / kShare][n % kShare]; });
  } while ((first += kBatch) < parts);
  if (p.shared_gates) {
    const float gate = top_k::scaled_score(Score::kSigmoid, top_k::warp_sum(shared_logit), 0.f);
    if (lane == 0) p.shared_gates[token] = gate;
  }
  top_k::for_own<kShare>([&](int i) { logits[i] = top_k::is_before(i, experts) ? logits[i] : -INFINITY; });
  __shared__ int ids[kMaxTokens][kMaxTopK];
  __shared__ float gates[kMaxTokens][kMaxTopK];
  top_k::choose<kShare, kMaxGroups / 32, /*kHurries=*/true>(p.rule, logits, nullptr, ids[token], gates[token]);
  if (lane >= p.rule.top_k) return -1;
  const int slot = token * p.rule.top_k + lane;
  p.ids[slot] = ids[token][lane], p.gates[slot] = gates[token][lane];
  return ids[token][lane];
}

template <int kShare>
CUTLASS_DEVICE void sort(const Params& p, int token, int expert) {
  __shared__ uint32_t takers[32 * kShare];
  __shared__ int starts[32 * kShare];
  const int lane = top_k::lane();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = threadIdx.x; i < 32 * kShare; i += blockDim.x) takers[i] = 0;
  __syncthreads();
  if (expert >= 0) atomicAdd(&takers[expert], 1u << token);
  __syncthreads();
  if (token == 0) {
    int sizes[kShare], own = 0;
    top_k::for_own<kShare>([&](int i) { own += sizes[i] = __popc(takers[lane * kShare + i]); });
    int start = saturating_prefix_sum(own, kMaxTokens * kMaxTopK) - own;
    top_k::for_own<kShare>([&](int i) {
      const int group = lane * kShare + i;
      starts[group] = start, start += sizes[i];
      if (group < p.rule.experts) p.group_sizes[group] = sizes[i];
    });
  }
  __syncthreads();
  if (expert >= 0) {
    const int place = starts[expert] + __popc(takers[expert] & ((1u << token) - 1));
    p.position[token * p.rule.top_k + lane] = place, p.tokens[place] = token;
  }
}

template <int kShare>
__global__ void __launch_bounds__(32 * kMaxTokens, 1) choose_and_sort_kernel(const Params p) {
  if (p.next_overlaps) pdl_release();
  // The shuffle tells the compiler that this is uniform.
  const int token = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  pdl_wait(/*next_overlaps=*/false);
  const int expert = choose<kShare>(p, token);
  if (p.position) sort<kShare>(p, token, expert);
}

}  // namespace

void launch(Stream stream, const ChooseAndSort& problem) {
  const Tensor& parts = problem.logit_parts;
  const int tokens = parts.rows(), experts = parts.columns() - bool(problem.shared_gates),
            top_k = problem.ids.columns();
  require(parts.size() > 0 && parts.size() < 1 << 30 && top_k > 0, "a block needs logits, and a positive top_k");
  require(tokens <= kMaxTokens && top_k <= kMaxTopK && experts <= kMaxExperts && problem.rule.num_groups <= kMaxGroups,
          "a block's top-k takes at most 16 tokens, and 32 of 512 experts in 32 groups");
  require(bool(problem.tokens) == bool(problem.position) && bool(problem.group_sizes) == bool(problem.position),
          "sorting a block's slots needs all three results");
  expect(parts, {DType::kFloat32}, {kAnyLength, kAnyLength, kAnyLength});
  expect(problem.gates, {DType::kFloat32}, {tokens, top_k});
  expect(problem.shared_gates, {DType::kFloat32}, {tokens, 1});
  for (const Tensor& slots : {problem.ids, problem.position}) expect(slots, {DType::kInt32}, {tokens, top_k});
  expect(problem.tokens, {DType::kInt32}, {tokens * top_k});
  expect(problem.group_sizes, {DType::kInt32}, {experts});
  const Params params{.rule = top_k::Rule::of(problem.rule, experts, top_k),
                      .parts = parts.as<float>(),
                      .num_parts = int(parts.matrices()),
                      .part_size = int(tokens * parts.columns()),
                      .pitch = int(parts.columns()),
                      .gates = problem.gates.as<float>(),
                      .shared_gates = problem.shared_gates.as<float>(),
                      .ids = problem.ids.as<int>(),
                      .tokens = problem.tokens.as<int>(),
                      .position = problem.position.as<int>(),
                      .group_sizes = problem.group_sizes.as<int>(),
                      .next_overlaps = stream.next_overlaps};
  const auto kernel = experts <= 128   ? choose_and_sort_kernel<4>
                      : experts <= 256 ? choose_and_sort_kernel<8>
                                       : choose_and_sort_kernel<kMaxExperts / 32>;
  leave_room_for_next(stream, reinterpret_cast<const void*>(kernel));
  enqueue(stream, "launching a block's top-k", kernel, {.blocks = 1, .threads = 32 * tokens, .waits = true}, params);
}

}  // namespace jax_cutlass
