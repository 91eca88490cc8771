#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<float, Tf32, Order::kKN, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<float, Tf32, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);
template void launch_gradient<float>(Stream, const Plan&, const GradientParams&, int);

}  // namespace jax_cutlass::tiled
