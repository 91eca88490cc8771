#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/weights_nibbles.cuh"

namespace jax_cutlass::persistent {

template void launch_with<WeightsInt4>(Stream, const GroupedProduct&);
template void launch_with<WeightsInt4>(Stream, const ActivatedProduct&);

}  // namespace jax_cutlass::persistent
