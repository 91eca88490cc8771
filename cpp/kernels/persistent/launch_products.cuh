// Puts a product's kernel together from a main loop and an epilogue. Files in instances/ instantiate this.
#pragma once

#include "kernels/persistent/epilogue/linear.cuh"
#include "kernels/persistent/epilogue/tall_activation.cuh"
#include "kernels/persistent/kernel.cuh"
#include "kernels/persistent/mainloop/product_loader.cuh"
#include "kernels/routing/routing.h"

namespace jax_cutlass::persistent {

template <class Mainloop>
void launch_linear(Stream stream, const Plan& plan, const Product& product) {
  if (product.out.size() == 0) return;
  const MatrixView out = MatrixView::of(product.out);
  const ProductLoader<Mainloop> loader(product, plan.layout);
  auto tiles = loader.tiles(plan, product);
  tiles.covers_all_rows &= !product.scatter;
  require(out.matrices == 1 || !(product.scatter || product.c || product.w_rest), "this product cannot split k");
  tiles.splits = out.matrices;
  tiles.split_steps = ceil_div(tiles.split_steps, out.matrices);
  const Scatter scatter{
      .index = product.scatter.as<int>(), .written = plan.written.as<uint8_t>(), .out = out, .c = product.c};
  const LinearEpilogue epilogue{
      .input = product.c && !product.scatter ? EpilogueInput(MatrixView::of(product.c)) : EpilogueInput{},
      .output = Output(out),
      .scatter = scatter,
      .alpha = product.alpha.as<float>(),
      .beta = product.beta.as<float>(),
      .row_scale = product.row_scale.as<float>(),
      .bias = product.bias,
      .x = {MatrixView::of(product.x.values), product.gather},
      .columns = out.columns,
      .out_is_float32 = product.out.dtype == DType::kFloat32};

  // Atomic adds start from `beta * c`. After a unique scatter, only the rows that it missed still need that.
  const Fill fill{.c = product.c, .beta = product.beta, .written = plan.written, .out = product.out};
  if (product.atomic) jax_cutlass::launch(stream, fill);
  if (plan.written) enqueue_clear(stream, scatter.written, out.rows);
  launch_kernel(stream, product.element, plan,
                KernelParams<ProductLoader<Mainloop>, LinearEpilogue>{loader, epilogue, tiles});
  if (plan.written) jax_cutlass::launch(stream, fill);
}

// Views a projection or its gradient as a matrix for each half.
inline MatrixView by_halves(const Tensor& tensor, bool gated) {
  const MatrixView view = MatrixView::of(tensor);
  return gated ? view.halves() : view;
}

template <class Mainloop>
void launch_activated(Stream stream, const Plan& plan, const Product& product) {
  constexpr TileLayout kLayout = IsAlwaysTall<Mainloop> ? TileLayout::kTall : TileLayout::kWide;
  using Epilogue = std::conditional_t<IsAlwaysTall<Mainloop>, TallActivationEpilogue, ActivationEpilogue>;
  const ProductLoader<Mainloop> loader(product, kLayout);
  const auto tiles = loader.tiles(plan, product);

  const ActivationEpilogue epilogue{.output = Output(MatrixView::of(product.out)),
                                    .pre = Output(by_halves(product.pre, product.activation->gated)),
                                    .function = *product.activation,
                                    .bias = {product.bias, product.second_bias()},
                                    .bias_pitch = int(product.bias.columns()),
                                    .columns = product.columns(),
                                    .gated = product.activation->gated,
                                    .keeps_pre = bool(product.pre),
                                    .only_pre = !product.out};
  launch_kernel<kLayout>(stream, product.element, plan,
                         KernelParams<ProductLoader<Mainloop>, Epilogue>{loader, Epilogue{epilogue}, tiles});
}

template <class Mainloop>
void launch_derivative(Stream stream, const Plan& plan, const Product& product) {
  const MatrixView activation = MatrixView::of(product.out);
  require(product.row_dots.rows() == kWarpsPerWarpgroup * ceil_div(activation.columns, 2 * kPanel),
          "row_dots needs a row for each warp of each 128 columns");
  const ProductLoader<Mainloop> loader(product);
  const auto tiles = loader.tiles(plan, product);
  const ActivationGradientEpilogue epilogue{.input = EpilogueInput(by_halves(product.pre, product.activation->gated)),
                                            .d_pre = Output(by_halves(product.d_pre, product.activation->gated)),
                                            .scaled_activation = Output(activation),
                                            .function = *product.activation,
                                            .row_scale = product.row_scale.as<float>(),
                                            .row_dots = product.row_dots.as<float>(),
                                            .rows = activation.rows,
                                            .columns = activation.columns};
  launch_kernel<TileLayout::kWide>(
      stream, product.element, plan,
      KernelParams<ProductLoader<Mainloop>, ActivationGradientEpilogue>{loader, epilogue, tiles});
}

}  // namespace jax_cutlass::persistent
