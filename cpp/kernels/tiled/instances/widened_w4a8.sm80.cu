#include "kernels/formats/rounded.cuh"
#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {

template void launch_product<BFloat16, WidenedW4A8<Int4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&,
                                                                             int);
template void launch_product<Float16, WidenedW4A8<Int4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&,
                                                                            int);
template void launch_product<BFloat16, WidenedW4A8<Nvfp4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&,
                                                                              int);
template void launch_product<Float16, WidenedW4A8<Nvfp4>, Order::kNK, false>(Stream, const Plan&, const ProductParams&,
                                                                             int);

}  // namespace jax_cutlass::tiled
