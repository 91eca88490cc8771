#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/mainloop/weights_tf32.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<WeightsTf32>(Stream, const Plan&, const Product&);
template void launch_activated<WeightsTf32>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
