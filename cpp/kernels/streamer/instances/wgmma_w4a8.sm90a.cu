#include "kernels/streamer/wgmma/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_with_wgmma<W4A8<Int4>>(Stream, const Plan&, const Product&, const Params&);
template void launch_with_wgmma<W4A8<Nvfp4>>(Stream, const Plan&, const Product&, const Params&);

}  // namespace jax_cutlass::streamer
