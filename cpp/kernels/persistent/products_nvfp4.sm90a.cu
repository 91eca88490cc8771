#include "kernels/formats/fp4.cuh"
#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/weights_nibbles.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<NibbleWeights<Nvfp4>>(Stream, const Plan&, const Product&);
template void launch_activated<NibbleWeights<Nvfp4>>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
