#include "kernels/streamer/wgmma/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_with_wgmma<W8A8>(Stream, const Plan&, const Product&, const Params&);

}  // namespace jax_cutlass::streamer
