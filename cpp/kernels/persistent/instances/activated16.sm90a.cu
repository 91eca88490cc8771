#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/mainloop/weights16.cuh"

namespace jax_cutlass::persistent {

template void launch_activated<Weights16>(Stream, const Plan&, const Product&);
template void launch_derivative<Weights16>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
