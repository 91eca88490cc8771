#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, W16A16, Order::kKN, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, W16A16, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, W8A8, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_gradient<BFloat16>(Stream, const Plan&, const GradientParams&, int);

}  // namespace jax_cutlass::tiled
