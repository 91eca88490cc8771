#include "kernels/streamer/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_kernels<BFloat16, W16A16>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, W8A16>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, W8A8>(Stream, const Params&, const Variant&, int);

}  // namespace jax_cutlass::streamer
