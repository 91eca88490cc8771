#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/mainloop/weights_w4a8.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<W4A8Weights<Nvfp4>>(Stream, const Plan&, const Product&);
template void launch_activated<W4A8Weights<Nvfp4>>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
