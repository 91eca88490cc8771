// Launches a weight gradient with a given epilogue.
#pragma once

#include "kernels/persistent/kernel.cuh"
#include "kernels/persistent/mainloop/gradient_loader.cuh"

namespace jax_cutlass::persistent {

// instances/float32_gradient.sm90a.cu defines this.
void launch_float32_gradient(Stream stream, const Plan& plan, const WeightGradient& gradient);

// The tiles cover each matrix's rows, rounded up to a multiple of `row_unit`.
template <class Epilogue>
void launch_gradient(Stream stream, const Plan& plan, const WeightGradient& gradient, const Epilogue& epilogue,
                     int row_unit = 1) {
  require((gradient.first_a_column | gradient.first_b_column) % 8 == 0,
          "the gradient's columns must start on a multiple of 8");
  const int rows = gradient.out.rows(), columns = gradient.out.columns();
  const MatrixView a = MatrixView::of(gradient.a).column_range(gradient.first_a_column, ceil_div(rows, 8) * 8);
  const MatrixView b = MatrixView::of(gradient.b).column_range(gradient.first_b_column, columns);

  const GradientLoader loader{.a_boxes = RaggedLoad<kPanel>(a),
                              .b_boxes = RaggedLoad<kPanel>(b),
                              .a = {a, gradient.a_index},
                              .b = {b, gradient.b_index}};
  const DepthGroupTiles::Params tiles{.groups = Groups::of(gradient),
                                      .rows = ceil_div(rows, row_unit) * row_unit,
                                      .row_tiles = ceil_div(rows, kTileSide),
                                      .column_tiles = ceil_div(columns, kTileSide)};
  launch_kernel(stream, gradient.a.dtype, plan, KernelParams<GradientLoader, Epilogue>{loader, epilogue, tiles});
}

}  // namespace jax_cutlass::persistent
