#include "kernels/persistent/gradient_loader.cuh"
#include "kernels/persistent/kernel.cuh"
#include "kernels/persistent/linear_epilogue.cuh"

namespace jax_cutlass::persistent {

void launch(Stream stream, const WeightGradient& problem) {
  const Schedule& schedule = problem.schedule;
  const MatrixView out = MatrixView::of(problem.out), a = MatrixView::of(problem.a);
  const MatrixView b = MatrixView::of(problem.b).column_range(problem.first_b_column, out.columns);

  const GradientLoader loader{.a_boxes = RaggedLoad<kPanel>(a),
                              .b_boxes = RaggedLoad<kPanel>(b),
                              .a = {a, problem.a_index},
                              .b = {b, problem.b_index}};
  const LinearEpilogue epilogue{.output = Output(out),
                                .alpha = problem.alpha.as<float>(),
                                .columns = out.columns,
                                .out_is_float32 = problem.out.dtype == DType::kFloat32};
  const DepthGroupTiles::Params tiles{.groups = {.sizes = schedule.group_sizes.as<int>(),
                                                 .offset = schedule.group_offset.as<int>(),
                                                 .num_sizes = int(schedule.group_sizes.size()),
                                                 .num_local = out.matrices,
                                                 .rows = problem.a_index ? int(problem.a_index.size()) : a.rows},
                                      .rows = out.rows,
                                      .row_tiles = ceil_div(out.rows, kTileSide),
                                      .column_tiles = ceil_div(out.columns, kTileSide)};
  launch_kernel(stream, problem.a.dtype, schedule,
                KernelParams<GradientLoader, LinearEpilogue>{loader, epilogue, tiles});
}

}  // namespace jax_cutlass::persistent
