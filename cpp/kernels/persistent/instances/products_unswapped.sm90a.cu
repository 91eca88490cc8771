#include "kernels/persistent/epilogue/unswapped.cuh"
#include "kernels/persistent/launch_products.cuh"

namespace jax_cutlass::persistent {
namespace {

// Fills in the fields of `epilogue` that every product has, and launches the kernel.
template <class Epilogue>
void launch_with(Stream stream, const Plan& plan, const Product& product, Epilogue epilogue) {
  if ((product.out ? product.out : product.pre).size() == 0) return;
  require(product.out.dtype != DType::kFloat32 && product.out.matrices() == 1,
          "the unswapped kernel writes one matrix, and no float32");
  const ProductLoader<UnswappedFp8> loader(product);
  epilogue.output = typename Epilogue::Store(MatrixView::of(product.out));
  epilogue.quantized = QuantizedOutput(product.quantized_output());
  if (!product.activation) epilogue.x = loader.x;  // A layer's own routing drops no row.
  epilogue.bias[0] = product.bias;
  epilogue.bias[1] = product.second_bias();
  epilogue.bias_pitch = product.bias.columns();
  epilogue.columns = product.columns();
  launch_kernel<TileLayout::kWide>(
      stream, product.element, plan,
      KernelParams<ProductLoader<UnswappedFp8>, Epilogue>{loader, epilogue, loader.tiles(plan, product)});
}

}  // namespace

void launch_unswapped(Stream stream, const Plan& plan, const Product& product) {
  require(!product.c && !product.scatter, "the unswapped kernel takes no c and no scatter");
  if (!product.activation) {
    return launch_with(
        stream, plan, product,
        UnswappedEpilogue<false>{.alpha = product.alpha.as<float>(), .row_scale = product.row_scale.as<float>()});
  }
  using Epilogue = UnswappedEpilogue<true>;
  launch_with(stream, plan, product,
              Epilogue{.pre = Epilogue::Store(by_halves(product.pre, product.has_halves())),
                       .function = *product.activation,
                       .gated = product.has_halves(),
                       .keeps_pre = bool(product.pre),
                       .only_pre = !product.out});
}

}  // namespace jax_cutlass::persistent
