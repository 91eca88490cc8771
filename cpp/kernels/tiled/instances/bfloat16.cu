#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, Format::kKN>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Format::kNK>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Format::kFp8Both>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<BFloat16, Format::kInt4>(Stream, const Plan&, const ProductParams&, int);
template void launch_gradient<BFloat16>(Stream, const Plan&, const GradientParams&, int);

}  // namespace jax_cutlass::tiled
