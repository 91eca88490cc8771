#include "kernels/sm90/launch_products.cuh"
#include "kernels/sm90/weights_fp8.cuh"

namespace jax_cutlass::sm90 {

template void launch_with<WeightsFp8<true>>(Stream, const GroupedProduct&);
template void launch_with<WeightsFp8<false>>(Stream, const ActivationGradient&);

}  // namespace jax_cutlass::sm90
