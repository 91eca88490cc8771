#include "kernels/persistent/epilogue/linear.cuh"
#include "kernels/persistent/kernel.cuh"
#include "kernels/persistent/mainloop/gradient_loader.cuh"

namespace jax_cutlass::persistent {

void launch(Stream stream, const Plan& plan, const WeightGradient& gradient) {
  require((gradient.first_a_column | gradient.first_b_column) % 8 == 0,
          "the gradient's columns must start on a multiple of 8");
  const MatrixView out = MatrixView::of(gradient.out);
  const MatrixView a = MatrixView::of(gradient.a).column_range(gradient.first_a_column, ceil_div(out.rows, 8) * 8);
  const MatrixView b = MatrixView::of(gradient.b).column_range(gradient.first_b_column, out.columns);

  const GradientLoader loader{.a_boxes = RaggedLoad<kPanel>(a),
                              .b_boxes = RaggedLoad<kPanel>(b),
                              .a = {a, gradient.a_index},
                              .b = {b, gradient.b_index}};
  const LinearEpilogue epilogue{.output = Output(out),
                                .alpha = gradient.alpha.as<float>(),
                                .columns = out.columns,
                                .out_is_float32 = gradient.out.dtype == DType::kFloat32};
  const DepthGroupTiles::Params tiles{.groups = Groups::of(gradient),
                                      .rows = out.rows,
                                      .row_tiles = ceil_div(out.rows, kTileSide),
                                      .column_tiles = ceil_div(out.columns, kTileSide)};
  launch_kernel(stream, gradient.a.dtype, plan, KernelParams<GradientLoader, LinearEpilogue>{loader, epilogue, tiles});
}

}  // namespace jax_cutlass::persistent
