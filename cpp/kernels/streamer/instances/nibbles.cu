#include "kernels/streamer/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_kernels<BFloat16, W4A16<Int4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, W4A16<Int4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, W4A16<Mxfp4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, W4A16<Mxfp4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, W4A16<Nvfp4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, W4A16<Nvfp4>>(Stream, const Params&, const Variant&, int);

}  // namespace jax_cutlass::streamer
