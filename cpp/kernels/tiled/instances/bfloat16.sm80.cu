#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, Pairing::kKN, void>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Pairing::kNK, void>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Pairing::kFp8Both, void>(Stream, const Plan&, const ProductParams&, int);
template void launch_gradient<BFloat16>(Stream, const Plan&, const GradientParams&, int);

}  // namespace jax_cutlass::tiled
