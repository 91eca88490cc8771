#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/weights_fp8.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<WeightsFp8<true>>(Stream, const Plan&, const Product&);
template void launch_derivative<WeightsFp8<false>>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
