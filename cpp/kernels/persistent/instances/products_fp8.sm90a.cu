#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/mainloop/weights_fp8.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<WeightsFp8>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
