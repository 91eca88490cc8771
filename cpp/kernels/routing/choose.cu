// Chooses experts from given logits. A warp takes a token.

#include "kernels/arch/launch.h"
#include "kernels/routing/top_k.cuh"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 2;

struct Params {
  top_k::Rule rule;
  const void* logits;
  const int* given_ids;
  float* gates;
  int* ids;
  int tokens;
};

template <class Logit, int kShare>
__global__ void __launch_bounds__(32 * kWarps) choose_kernel(const Params p) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, first = token * p.rule.top_k;
  if (token >= p.tokens) return;

  const Logit* row = static_cast<const Logit*>(p.logits) + token * p.rule.experts + top_k::lane();
  float logits[kShare];
  top_k::for_own<kShare>([&](int i) {
    // Adding 0 makes -0 tie with 0.
    logits[i] = top_k::is_before(i, p.rule.experts) ? float(row[32 * i]) + 0.f : -INFINITY;
  });
  top_k::choose(p.rule, logits, p.given_ids ? p.given_ids + first : nullptr, p.ids + first, p.gates + first);
}

template <class Logit>
auto kernel_for(int experts) {
  return experts <= 128   ? choose_kernel<Logit, 4>
         : experts <= 256 ? choose_kernel<Logit, 8>
         : experts <= 512 ? choose_kernel<Logit, 16>
                          : choose_kernel<Logit, top_k::kMaxExperts / 32>;
}

}  // namespace

void launch(Stream stream, const ChooseExperts& problem) {
  const int tokens = problem.logits.rows(), experts = problem.logits.columns(), top_k = problem.ids.columns();
  expect(problem.logits, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {tokens, experts});
  expect(problem.gates, {DType::kFloat32}, {tokens, top_k});
  for (const Tensor& ids : {problem.given_ids, problem.ids}) expect(ids, {DType::kInt32}, {tokens, top_k});
  if (problem.ids.size() == 0) return;
  const Params params{.rule = top_k::Rule::of(problem.rule, experts, top_k),
                      .logits = problem.logits.data,
                      .given_ids = problem.given_ids.as<int>(),
                      .gates = problem.gates.as<float>(),
                      .ids = problem.ids.as<int>(),
                      .tokens = tokens};
  const DType dtype = problem.logits.dtype;
  const auto kernel = dtype == DType::kFloat32   ? kernel_for<float>(experts)
                      : dtype == DType::kFloat16 ? kernel_for<Float16>(experts)
                                                 : kernel_for<BFloat16>(experts);
  enqueue(stream, "launching the router's kernel", kernel, {ceil_div(tokens, kWarps), 32 * kWarps}, params);
}

}  // namespace jax_cutlass
