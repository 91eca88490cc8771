// Chooses and sorts the experts of up to 32 tokens, in one block with a warp for each. A token takes an expert only
// once, so a word of bits holds each expert's tokens.

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/group_scan.cuh"
#include "kernels/routing/top_k.cuh"

namespace jax_cutlass {
namespace {

constexpr int kMaxTokens = 32;
constexpr int kMaxExperts = 512, kMaxGroups = 32;  // These keep a thread within its 64 registers.

struct Params {
  top_k::Rule rule;
  const float* parts;
  int num_parts, part_size, pitch;
  float *gates, *shared_gates;
  int *ids, *tokens, *position, *group_sizes;
  bool next_overlaps;
};

// Chooses from the sum of the parts of this warp's logits.
template <int kShare>
CUTLASS_DEVICE void choose(const Params& p, int token) {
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
  const int slot = token * p.rule.top_k;
  top_k::choose<kShare, kMaxGroups / 32>(p.rule, logits, nullptr, p.ids + slot, p.gates + slot);
}

// A lane reads back only the ids that it wrote.
template <int kShare>
CUTLASS_DEVICE void sort(const Params& p, int token) {
  __shared__ uint32_t takers[32 * kShare];
  __shared__ int starts[32 * kShare];
  const int lane = top_k::lane(), experts = p.rule.experts, first = token * p.rule.top_k, end = first + p.rule.top_k;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) takers[expert] = 0;
  __syncthreads();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int slot = first + lane; slot < end; slot += 32) atomicAdd(&takers[p.ids[slot]], 1u << token);
  __syncthreads();
  if (token == 0) {
    const int run = ceil_div(experts, 32), begin = lane * run, stop = min(begin + run, experts);
    int own = 0;
    for (int expert = begin; expert < stop; ++expert) own += __popc(takers[expert]);
    int start = saturating_prefix_sum(own, kMaxTokens * p.rule.top_k) - own;
    for (int expert = begin; expert < stop; ++expert) {
      const int size = __popc(takers[expert]);
      starts[expert] = start, p.group_sizes[expert] = size;
      start += size;
    }
  }
  __syncthreads();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int slot = first + lane; slot < end; slot += 32) {
    const int expert = p.ids[slot], place = starts[expert] + __popc(takers[expert] & ((1u << token) - 1));
    p.position[slot] = place, p.tokens[place] = token;
  }
}

// The shuffle tells the compiler that this is uniform. Doing it again spares a register.
CUTLASS_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

template <int kShare>
__global__ void __launch_bounds__(32 * kMaxTokens, 1) choose_and_sort_kernel(const Params p) {
  if (p.next_overlaps) pdl_release();
  pdl_wait(/*next_overlaps=*/false);
  choose<kShare>(p, warp_index());
  if (p.position) sort<kShare>(p, warp_index());
}

}  // namespace

void launch(Stream stream, const ChooseAndSort& problem) {
  const Tensor& parts = problem.logit_parts;
  const int tokens = parts.rows(), experts = parts.columns() - bool(problem.shared_gates),
            top_k = problem.ids.columns();
  require(parts.size() > 0 && parts.size() < 1 << 30 && top_k > 0, "a block needs logits, and a positive top_k");
  require(tokens <= kMaxTokens && experts <= kMaxExperts && problem.rule.num_groups <= kMaxGroups,
          "a block's top-k takes at most 32 tokens, and 512 experts in 32 groups");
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
