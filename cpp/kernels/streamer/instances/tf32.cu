#include "kernels/streamer/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_kernels<float, Tf32>(Stream, const Params&, const Variant&, int);

}  // namespace jax_cutlass::streamer
