#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/weights16.cuh"

namespace jax_cutlass::persistent {

template void launch_with<Weights16>(Stream, const GroupedProduct&);

}  // namespace jax_cutlass::persistent
