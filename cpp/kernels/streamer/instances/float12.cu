#include "kernels/streamer/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_kernels<BFloat16, W12A16>(Stream, const Params&, const Variant&, int);

}  // namespace jax_cutlass::streamer
