// Chooses the experts of a block's tokens, a warp for each. One block's 32 tokens can be sorted here too: a token takes
// an expert only once, so a word of bits holds each expert's tokens.

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/group_scan.cuh"
#include "kernels/routing/chooser.cuh"

namespace jax_cutlass {
namespace {

constexpr int kMaxWarps = 32, kWarpsWithoutSort = 4;

struct Params {
  Chooser chooser;
  float *gates, *shared_gates;
  int *ids, *tokens, *position, *group_sizes;
  bool next_overlaps;
};

__global__ void __launch_bounds__(32 * kMaxWarps, 1) choose_and_sort_kernel(const Params p) {
  __shared__ uint32_t takers[Chooser::kMaxExperts];
  __shared__ int starts[Chooser::kMaxExperts];
  const int experts = p.chooser.rule.experts, top_k = p.chooser.rule.top_k, lane = threadIdx.x % 32;
  const int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, first = token * top_k;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) takers[expert] = 0;
  __syncthreads();
  pdl_wait(p.next_overlaps);
  if (token >= p.chooser.tokens) return;

  p.chooser.choose(token, p.ids + first, p.gates + first, /*needs_gates=*/true);
  if (p.shared_gates) {
    const float gate = p.chooser.shared_gate(token);
    if (lane == 0) p.shared_gates[token] = gate;
  }
  if (!p.position) return;

  // A lane reads back only the ids that it wrote.
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane; j < top_k; j += 32) atomicAdd(&takers[p.ids[first + j]], 1u << token);
  __syncthreads();
  if (token == 0) {
    const int run = ceil_div(experts, 32), begin = lane * run, end = min(begin + run, experts);
    int own = 0;
    for (int expert = begin; expert < end; ++expert) own += __popc(takers[expert]);
    int start = saturating_prefix_sum(own, p.chooser.tokens * top_k) - own;
    for (int expert = begin; expert < end; ++expert) {
      const int size = __popc(takers[expert]);
      starts[expert] = start, p.group_sizes[expert] = size;
      start += size;
    }
  }
  __syncthreads();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int j = lane; j < top_k; j += 32) {
    const int expert = p.ids[first + j], place = starts[expert] + __popc(takers[expert] & ((1u << token) - 1));
    p.position[first + j] = place, p.tokens[place] = token;
  }
}

}  // namespace

void launch(Stream stream, const ChooseAndSort& problem) {
  const Chooser chooser = Chooser::of(problem.choice);
  const int tokens = chooser.tokens, top_k = chooser.rule.top_k;
  const bool sorts = bool(problem.position);
  require(bool(problem.tokens) == sorts && bool(problem.group_sizes) == sorts && (!sorts || tokens <= kMaxWarps),
          "sorting a block's slots needs all three results, and at most 32 tokens");
  expect(problem.gates, {DType::kFloat32}, {tokens, top_k});
  expect(problem.shared_gates, {DType::kFloat32}, {tokens, 1});
  for (const Tensor& slots : {problem.ids, problem.position}) expect(slots, {DType::kInt32}, {tokens, top_k});
  expect(problem.tokens, {DType::kInt32}, {tokens * top_k});
  expect(problem.group_sizes, {DType::kInt32}, {chooser.rule.experts});
  const Params params{.chooser = chooser,
                      .gates = problem.gates.as<float>(),
                      .shared_gates = problem.shared_gates.as<float>(),
                      .ids = problem.ids.as<int>(),
                      .tokens = problem.tokens.as<int>(),
                      .position = problem.position.as<int>(),
                      .group_sizes = problem.group_sizes.as<int>(),
                      .next_overlaps = stream.next_overlaps};
  const int warps = sorts ? tokens : kWarpsWithoutSort;
  leave_room_for_next(stream, reinterpret_cast<const void*>(choose_and_sort_kernel));
  enqueue(stream, "launching a block's top-k", choose_and_sort_kernel,
          {.blocks = ceil_div(tokens, warps), .threads = 32 * warps, .waits = true}, params);
}

}  // namespace jax_cutlass
