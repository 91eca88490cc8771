// These are the only kernels that need compute capability 8.9, for its FP8 tensor cores.

#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, W8A8, Order::kNK, true>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, W8A8, Order::kNK, true>(Stream, const Plan&, const ProductParams&, int);

}  // namespace jax_cutlass::tiled
