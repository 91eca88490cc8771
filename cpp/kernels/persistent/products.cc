// Picks a product's kernel by its epilogue and the format of its weights.

#include <type_traits>

#include "kernels/common/contract.h"
#include "kernels/formats/codecs.h"
#include "kernels/persistent/persistent.h"

namespace jax_cutlass::persistent {

struct Weights16;
template <class Codec>
struct NibbleWeights;
struct WeightsFp8;

// In launch_products.cuh.
template <class Weights>
void launch_linear(Stream stream, const Plan& plan, const Product& product);
template <class Weights>
void launch_activated(Stream stream, const Plan& plan, const Product& product);
template <class Weights>
void launch_derivative(Stream stream, const Plan& plan, const Product& product);

// In products_unswapped.sm90a.cu.
void launch_unswapped(Stream stream, const Plan& plan, const Product& product);

// In derivative_fp8.sm90a.cu.
void launch_unswapped_derivative(Stream stream, const Plan& plan, const Product& product);

namespace {

void check(const Plan& plan, const Product& product) {
  require(bool(product.group_sizes), "the large kernel needs the groups' sizes");
  require(bool(plan.written) == (product.scatter && !product.atomic), "exactly a unique scatter needs written");
  require(!product.activation || product.d_pre || !product.row_scale, "this activation takes no row_scale");
  expect(plan.written, {DType::kUInt8}, {product.out.rows()});
}

template <class Weights>
void launch_forward(Stream stream, const Plan& plan, const Product& product) {
  (product.activation ? launch_activated<Weights> : launch_linear<Weights>)(stream, plan, product);
}

void launch_fp8(Stream stream, const Plan& plan, const Product& product) {
  if (product.d_pre) return launch_unswapped_derivative(stream, plan, product);
  if (product.activation || plan.unswapped) return launch_unswapped(stream, plan, product);
  launch_linear<WeightsFp8>(stream, plan, product);
}

}  // namespace

void launch(Stream stream, const Plan& plan, const Product& product) {
  check(plan, product);
  if (is_fp8(product.w.format)) return launch_fp8(stream, plan, product);
  if (product.d_pre) return launch_derivative<Weights16>(stream, plan, product);
  with_codec(product.w, [&]<class Codec>() {
    launch_forward<std::conditional_t<std::is_void_v<Codec>, Weights16, NibbleWeights<Codec>>>(stream, plan, product);
  });
}

}  // namespace jax_cutlass::persistent
