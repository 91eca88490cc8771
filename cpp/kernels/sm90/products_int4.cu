#include "kernels/sm90/launch_products.cuh"
#include "kernels/sm90/weights_int4.cuh"

namespace jax_cutlass::sm90 {

template void launch_with<WeightsInt4>(Stream, const GroupedProduct&);
template void launch_with<WeightsInt4>(Stream, const ActivatedProduct&);

}  // namespace jax_cutlass::sm90
