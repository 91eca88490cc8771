#include "kernels/formats/float12.cuh"
#include "kernels/streamer/wgmma/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_with_wgmma<W12A16>(Stream, const Plan&, const Product&, const Params&);

}  // namespace jax_cutlass::streamer
