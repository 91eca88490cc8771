#include "kernels/persistent/epilogue/linear.cuh"
#include "kernels/persistent/launch_gradient.cuh"

namespace jax_cutlass::persistent {

void launch(Stream stream, const Plan& plan, const WeightGradient& gradient) {
  if (gradient.out.dtype == DType::kFloat32) return launch_float32_gradient(stream, plan, gradient);
  const MatrixView out = MatrixView::of(gradient.out);
  launch_gradient(stream, plan, gradient,
                  LinearEpilogue{.output = Output(out), .alpha = gradient.alpha.as<float>(), .columns = out.columns});
}

}  // namespace jax_cutlass::persistent
