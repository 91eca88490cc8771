#include "kernels/formats/fp4_in_float16.cuh"
#include "kernels/streamer/wgmma/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_with_wgmma<W4A16<InFloat16<Mxfp4>>>(Stream, const Plan&, const Product&, const Params&);
template void launch_with_wgmma<W4A16<InFloat16<Nvfp4>>>(Stream, const Plan&, const Product&, const Params&);

}  // namespace jax_cutlass::streamer
