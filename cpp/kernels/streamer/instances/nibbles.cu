#include "kernels/streamer/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_kernels<BFloat16, Int4>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, Int4>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, Mxfp4>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, Mxfp4>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, Nvfp4>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, Nvfp4>(Stream, const Params&, const Variant&, int);

}  // namespace jax_cutlass::streamer
