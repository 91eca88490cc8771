#include "kernels/persistent/epilogue/float32_gradient.cuh"
#include "kernels/persistent/launch_gradient.cuh"

namespace jax_cutlass::persistent {

void launch_float32_gradient(Stream stream, const Plan& plan, const WeightGradient& gradient) {
  const MatrixView out = MatrixView::of(gradient.out);
  const uint64_t eviction = plan.evicts_first ? uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST) : kNormalEviction;
  Float32GradientEpilogue epilogue{.output = {make_float32_map(out, kStoreTileRows), eviction},
                                   .alpha = gradient.alpha.as<float>(),
                                   .beta = gradient.beta.as<float>(),
                                   .columns = out.columns,
                                   .out_is_c = gradient.c.data == gradient.out.data,
                                   .prefetches = plan.prefetches};
  if (gradient.c) {
    require(int64_t{out.matrices} * out.rows <= INT_MAX - kTileSide, "c has 2**31 rows or more: split it");
    MatrixView c = MatrixView::of(gradient.c);
    c.rows *= std::exchange(c.matrices, 1);
    c.matrix_pitch = c.rows * c.row_pitch;
    epilogue.input = {EpilogueInput(c), out.rows};
  }
  launch_gradient(stream, plan, gradient, epilogue, kFloat32RowUnit);
}

}  // namespace jax_cutlass::persistent
