// Picks a product's kernel by its recipe and its epilogue.

#include "kernels/common/contract.h"
#include "kernels/persistent/persistent.h"

namespace jax_cutlass::persistent {

struct Weights16;
template <class R>
struct NibbleWeights;
template <class Codec>
struct W4A8Weights;
struct WeightsFp8;
struct WeightsTf32;

// launch_products.cuh defines these, and instances/ instantiates them.
template <class Mainloop>
void launch_linear(Stream stream, const Plan& plan, const Product& product);
template <class Mainloop>
void launch_activated(Stream stream, const Plan& plan, const Product& product);
template <class Mainloop>
void launch_derivative(Stream stream, const Plan& plan, const Product& product);

// instances/products_unswapped.sm90a.cu defines this.
void launch_unswapped(Stream stream, const Plan& plan, const Product& product);

// instances/derivative_fp8.sm90a.cu defines this.
void launch_unswapped_derivative(Stream stream, const Plan& plan, const Product& product);

namespace {

void check(const Plan& plan, const Product& product) {
  require(bool(product.group_sizes), "the large kernel needs the groups' sizes");
  require(bool(plan.written) == (product.scatter && !product.atomic), "exactly a unique scatter needs written");
  require(!product.activation || product.d_pre || !product.row_scale, "this activation takes no row_scale");
  expect(plan.written, {DType::kUInt8}, {product.out.rows()});
}

template <class Mainloop>
void launch_forward(Stream stream, const Plan& plan, const Product& product) {
  (product.activation ? launch_activated<Mainloop> : launch_linear<Mainloop>)(stream, plan, product);
}

void launch_fp8(Stream stream, const Plan& plan, const Product& product) {
  if (product.d_pre) return launch_unswapped_derivative(stream, plan, product);
  if (product.activation || plan.unswapped) return launch_unswapped(stream, plan, product);
  launch_linear<WeightsFp8>(stream, plan, product);
}

}  // namespace

void launch(Stream stream, const Plan& plan, const Product& product) {
  check(plan, product);
  with_recipe(product, [&]<class R>(R) {
    if constexpr (R::kRecipe == kWidenedW4A8) {
      throw std::invalid_argument("the large kernel takes rounded rows only in FP8");
    } else if constexpr (R::kRecipe == kW4A8) {
      launch_forward<W4A8Weights<typename R::Codec>>(stream, plan, product);
    } else if constexpr (R::kScaling == Scaling::kGroups) {
      if constexpr (IsFp4<typename R::Codec>) {
        using Twin = NibbleWeights<W4A16<InFloat16<typename R::Codec>>>;
        if (product.element == DType::kFloat16) {
          require(!product.gather && !product.activation, "this kernel fuses no gather or activation in float16");
          return launch_linear<Twin>(stream, plan, product);
        }
      }
      launch_forward<NibbleWeights<R>>(stream, plan, product);
    } else if constexpr (R::kRecipe.mma == MmaInput::kFp8) {
      launch_fp8(stream, plan, product);
    } else if constexpr (R::kRecipe == kTf32) {
      require(!product.d_pre, "the large kernel takes no activation's gradient in float32");
      launch_forward<WeightsTf32>(stream, plan, product);
    } else {
      require(!R::kIsQuantized, "FP8 weights need FP8 tokens");
      (product.d_pre ? launch_derivative<Weights16> : launch_forward<Weights16>)(stream, plan, product);
    }
  });
}

}  // namespace jax_cutlass::persistent
