// Picks a product's kernel by the format of its weights.

#include "kernels/product.h"

namespace jax_cutlass::persistent {

struct Weights16;
struct WeightsInt4;
template <bool kAnyTypes>
struct WeightsFp8;

// In launch_products.cuh.
template <class Weights>
void launch_with(Stream stream, const GroupedProduct& problem);
template <class Weights>
void launch_with(Stream stream, const ActivatedProduct& problem);
template <class Weights>
void launch_with(Stream stream, const ActivationGradient& problem);

// In products_unswapped.cu.
void launch_unswapped(Stream stream, const GroupedProduct& problem);
void launch_unswapped(Stream stream, const ActivatedProduct& problem);

void launch(Stream stream, const GroupedProduct& problem) {
  if (problem.schedule.unswapped) return launch_unswapped(stream, problem);
  const DType dtype = problem.factors.w.dtype;
  if (dtype == DType::kInt32) return launch_with<WeightsInt4>(stream, problem);
  is_fp8(dtype) ? launch_with<WeightsFp8<true>>(stream, problem) : launch_with<Weights16>(stream, problem);
}

void launch(Stream stream, const ActivatedProduct& problem) {
  const DType dtype = problem.factors.w.dtype;
  if (dtype == DType::kInt32) return launch_with<WeightsInt4>(stream, problem);
  is_fp8(dtype) ? launch_unswapped(stream, problem) : launch_with<Weights16>(stream, problem);
}

void launch(Stream stream, const ActivationGradient& problem) {
  const DType dtype = problem.factors.w.dtype;
  require(dtype != DType::kInt32, "a gradient takes no INT4 weights");
  is_fp8(dtype) ? launch_with<WeightsFp8<false>>(stream, problem) : launch_with<Weights16>(stream, problem);
}

}  // namespace jax_cutlass::persistent
