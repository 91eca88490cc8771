#include "kernels/formats/fp4_in_float16.cuh"
#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/mainloop/weights_nibbles.cuh"

namespace jax_cutlass::persistent {

template void launch_linear<NibbleWeights<W4A16<InFloat16<Mxfp4>>>>(Stream, const Plan&, const Product&);
template void launch_linear<NibbleWeights<W4A16<InFloat16<Nvfp4>>>>(Stream, const Plan&, const Product&);

}  // namespace jax_cutlass::persistent
