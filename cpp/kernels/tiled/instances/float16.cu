#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<Float16, Format::kKN>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, Format::kNK>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, Format::kFp8Both>(Stream, const Plan&, const ProductParams&, int);
template void launch_product<Float16, Format::kInt4>(Stream, const Plan&, const ProductParams&, int);
template void launch_gradient<Float16>(Stream, const Plan&, const GradientParams&, int);

}  // namespace jax_cutlass::tiled
