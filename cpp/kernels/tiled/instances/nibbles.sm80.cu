#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, W4A16<Int4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, W4A16<Int4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, W4A16<Mxfp4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, W4A16<Mxfp4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, W4A16<Nvfp4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, W4A16<Nvfp4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);

}  // namespace jax_cutlass::tiled
