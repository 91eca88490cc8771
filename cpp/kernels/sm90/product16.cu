#include "kernels/sm90/launch_products.cuh"
#include "kernels/sm90/weights16.cuh"

namespace jax_cutlass::sm90 {

template void launch_with<Weights16>(Stream, const GroupedProduct&);

}  // namespace jax_cutlass::sm90
