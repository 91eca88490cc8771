#include "kernels/formats/rounded.cuh"
#include "kernels/streamer/launch.cuh"

namespace jax_cutlass::streamer {

template void launch_kernels<BFloat16, WidenedW4A8<Int4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, WidenedW4A8<Int4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<BFloat16, WidenedW4A8<Nvfp4>>(Stream, const Params&, const Variant&, int);
template void launch_kernels<Float16, WidenedW4A8<Nvfp4>>(Stream, const Params&, const Variant&, int);

}  // namespace jax_cutlass::streamer
