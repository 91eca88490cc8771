#include "kernels/formats/float12.cuh"
#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/mainloop/weights_nibbles.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<NibbleWeights<W12A16>>(Stream, const Plan&, const Product&);
template void launch_activated<NibbleWeights<W12A16>>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
