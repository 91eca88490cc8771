#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/weights_fp8.cuh"

namespace jax_cutlass::persistent {

template void launch_with<WeightsFp8<true>>(Stream, const GroupedProduct&);
template void launch_with<WeightsFp8<false>>(Stream, const ActivationGradient&);

}  // namespace jax_cutlass::persistent
