#include "kernels/formats/int4.cuh"
#include "kernels/streamer/wgmma/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_with_wgmma<W4A16<Int4>>(Stream, const Plan&, const Product&, const Params&);

}  // namespace jax_cutlass::streamer
