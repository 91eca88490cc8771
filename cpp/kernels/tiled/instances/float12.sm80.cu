#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, W12A16, Order::kNK, false>(Stream, const Plan&, const ProductParams&, int);

}  // namespace jax_cutlass::tiled
