#include "kernels/persistent/epilogue/float32_gradient.cuh"
#include "kernels/persistent/launch_gradient.cuh"

namespace jax_cutlass::persistent {

void launch_float32_gradient(Stream stream, const Plan& plan, const WeightGradient& gradient) {
  const MatrixView out = MatrixView::of(gradient.out);
  Float32GradientEpilogue epilogue{.output = make_tensor_map(out, kStoreTileRows),
                                   .alpha = gradient.alpha.as<float>(),
                                   .beta = gradient.beta.as<float>(),
                                   .columns = out.columns};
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
