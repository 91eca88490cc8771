#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, Pairing::kNibbles, Int4>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, Pairing::kNibbles, Int4>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Pairing::kNibbles, Mxfp4>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, Pairing::kNibbles, Mxfp4>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Pairing::kNibbles, Nvfp4>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, Pairing::kNibbles, Nvfp4>(Stream, const Plan&, const ProductParams&, int);

}  // namespace jax_cutlass::tiled
