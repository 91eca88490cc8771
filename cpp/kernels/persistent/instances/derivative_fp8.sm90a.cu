#include "kernels/persistent/epilogue/unswapped_derivative.cuh"
#include "kernels/persistent/launch_products.cuh"

namespace jax_cutlass::persistent {

void launch_unswapped_derivative(Stream stream, const Plan& plan, const Product& product) {
  const MatrixView activation = MatrixView::of(product.out), pre = by_halves(product.pre, product.activation->gated);
  require(product.row_dots.rows() == 4 * ceil_div(activation.columns, 2 * kPanel),
          "row_dots needs four rows for each 128 columns");
  require(!product.w.channel_scales, "an activation's gradient takes no scales for whole channels");
  if (product.out.size() == 0) return;
  using Loader = ProductLoader<UnswappedFp8>;
  using Epilogue = UnswappedDerivative;
  const Loader loader(product);
  const Epilogue epilogue{
      .input = {.pre = make_tensor_map(pre, Epilogue::kHalf), .halves = pre.matrices, .columns = activation.columns},
      .d_pre = Epilogue::Store(by_halves(product.d_pre, product.activation->gated)),
      .scaled_activation = Epilogue::Store(activation),
      .quantized = QuantizedOutput(product.quantized_output()),
      .function = *product.activation,
      .row_scale = product.row_scale.as<float>(),
      .row_dots = product.row_dots.as<float>(),
      .rows = activation.rows};
  launch_kernel<TileLayout::kWide>(stream, product.element, plan,
                                   KernelParams<Loader, Epilogue>{loader, epilogue, loader.tiles(plan, product)});
}

}  // namespace jax_cutlass::persistent
