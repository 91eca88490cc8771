// Puts the products' kernels together, for weights of any format. Each format instantiates these in files of its own.
#pragma once

#include "kernels/persistent/activation_epilogue.cuh"
#include "kernels/persistent/kernel.cuh"
#include "kernels/persistent/linear_epilogue.cuh"
#include "kernels/persistent/product_loader.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass::persistent {

template <class Weights>
void launch_with(Stream stream, const GroupedProduct& problem) {
  if (problem.out.size() == 0) return;
  const MatrixView out = MatrixView::of(problem.out);
  const bool unique = problem.scatter && problem.written, atomic = problem.scatter && !problem.written;
  require(!atomic || problem.out.dtype == DType::kFloat32, "an atomic scatter needs a float32 output");

  const ProductLoader<Weights> loader(problem.factors, out.columns, /*gated=*/false);
  auto tiles = loader.tiles(problem.schedule, problem.factors, out.columns, /*gated=*/false);
  tiles.covers_all_rows = !problem.scatter;
  require(out.matrices == 1 || !(problem.scatter || problem.c || problem.factors.second_w),
          "this product cannot split k");
  tiles.splits = out.matrices;
  tiles.split_steps = ceil_div(tiles.split_steps, out.matrices);
  const Scatter scatter{
      .index = problem.scatter.as<int>(), .written = problem.written.as<uint8_t>(), .out = out, .c = problem.c};
  const LinearEpilogue epilogue{
      .input = problem.c && !problem.scatter ? EpilogueInput(MatrixView::of(problem.c)) : EpilogueInput{},
      .output = Output(out),
      .scatter = scatter,
      .alpha = problem.alpha.as<float>(),
      .beta = problem.beta.as<float>(),
      .row_scale = problem.row_scale.as<float>(),
      .bias = problem.bias,
      .x = loader.x,
      .columns = out.columns,
      .out_is_float32 = problem.out.dtype == DType::kFloat32};

  // Atomic adds start from `beta * c`. After a unique scatter, only the rows that it missed still need that.
  const Fill fill{.c = problem.c, .beta = problem.beta, .written = problem.written, .out = problem.out};
  if (atomic) jax_cutlass::launch(stream, fill);
  if (unique) check_cuda(cudaMemsetAsync(scatter.written, 0, out.rows, stream.handle), "clearing a row mask");
  launch_kernel(stream, problem.factors.element, problem.schedule,
                KernelParams<ProductLoader<Weights>, LinearEpilogue>{loader, epilogue, tiles});
  if (unique) jax_cutlass::launch(stream, fill);
}

// A projection or its gradient, as a matrix for each half.
inline MatrixView by_halves(const Tensor& tensor, bool gated) {
  const MatrixView view = MatrixView::of(tensor);
  return gated ? view.halves() : view;
}

// The bias of a consumer's second panel.
inline Tensor second_bias_of(const ActivatedProduct& problem) {
  Tensor bias = problem.second_bias ? problem.second_bias : problem.bias;
  if (problem.gated && !problem.second_bias && bias.data) {
    bias.data = bias.as<char>() + problem.out.columns() * size_of(bias.dtype);
  }
  return bias;
}

template <class Weights>
void launch_with(Stream stream, const ActivatedProduct& problem) {
  const MatrixView out = MatrixView::of(problem.out);
  const ProductLoader<Weights> loader(problem.factors, out.columns, problem.gated);
  const auto tiles = loader.tiles(problem.schedule, problem.factors, out.columns, problem.gated);

  const ActivationEpilogue epilogue{.output = Output(out),
                                    .pre = Output(by_halves(problem.pre, problem.gated)),
                                    .function = problem.activation,
                                    .bias = {problem.bias, second_bias_of(problem)},
                                    .bias_pitch = int(problem.bias.columns()),
                                    .columns = out.columns,
                                    .gated = problem.gated,
                                    .keeps_pre = bool(problem.pre)};
  launch_kernel<TileLayout::kWide>(stream, problem.factors.element, problem.schedule,
                                   KernelParams<ProductLoader<Weights>, ActivationEpilogue>{loader, epilogue, tiles});
}

template <class Weights>
void launch_with(Stream stream, const ActivationGradient& problem) {
  const MatrixView activation = MatrixView::of(problem.scaled_activation);
  require(problem.row_dots.rows() == kWarpsPerWarpgroup * ceil_div(activation.columns, 2 * kPanel),
          "row_dots needs a row for each warp of each 128 columns");
  const ProductLoader<Weights> loader(problem.factors, activation.columns, /*gated=*/false);
  const auto tiles = loader.tiles(problem.schedule, problem.factors, activation.columns, /*gated=*/false);
  const ActivationGradientEpilogue epilogue{.input = EpilogueInput(by_halves(problem.pre, problem.gated)),
                                            .d_pre = Output(by_halves(problem.d_pre, problem.gated)),
                                            .scaled_activation = Output(activation),
                                            .function = problem.activation,
                                            .row_scale = problem.row_scale.as<float>(),
                                            .row_dots = problem.row_dots.as<float>(),
                                            .rows = activation.rows,
                                            .columns = activation.columns};
  launch_kernel<TileLayout::kWide>(
      stream, problem.factors.element, problem.schedule,
      KernelParams<ProductLoader<Weights>, ActivationGradientEpilogue>{loader, epilogue, tiles});
}

}  // namespace jax_cutlass::persistent
