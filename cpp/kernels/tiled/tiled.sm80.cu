// Turns a product or a weight gradient into kernel parameters and a grid.

#include "kernels/arch/launch.h"
#include "kernels/tiled/tiled.h"

#include <algorithm>

#include "kernels/arch/device.h"
#include "kernels/common/contract.h"
#include "kernels/mma/tile_terms.cuh"
#include "kernels/tiled/params.cuh"

namespace jax_cutlass::tiled {

// tiny.sm90a.cu defines this.
void launch_tiny_scatter(Stream stream, const Plan& plan, const Product& product, const ProductParams& params,
                         int blocks);

namespace {

constexpr int kFillWarps = 8;

// Gives `beta * c`, or 0, to the rows that are not marked as written.
template <class Element>
__global__ void __launch_bounds__(32 * kFillWarps) fill_kernel(const __grid_constant__ ProductParams p) {
  const int64_t row = int64_t{blockIdx.x} * kFillWarps + threadIdx.x / 32;
  if (row < p.out_rows && !(p.written && p.written[row])) fill_row<Element>(p, row, beta_of(p));
}

void fill(Stream stream, DType element, const ProductParams& params) {
  with_float(element, [&]<class Element>(Element) {
    enqueue(stream, "launching the fill of a scatter's rows", fill_kernel<Element>,
            {ceil_div(params.out_rows, kFillWarps), 32 * kFillWarps}, params);
  });
}

void clear(Stream stream, const Tensor& tensor) { enqueue_clear(stream, tensor.data, tensor.bytes()); }

// Tells whether instances/ has kernels for a recipe: FP8 weights need FP8 tokens, and FP8 needs scales
// for blocks.
constexpr bool takes(Recipe recipe) {
  return recipe.mma == MmaInput::kFp8 ? recipe.scaling == Scaling::kBlocks : recipe.scaling != Scaling::kBlocks;
}

void check(Stream stream, const Plan& plan, const Product& product, const Params& params) {
  const Recipe recipe = product.recipe();
  require(plan.tokens > 0 && plan.channels > 1, "a tile's sides must be positive");
  require(bool(product.group_sizes), "the tiled kernels need the groups' sizes");
  require(!recipe.is_quantized() || !product.w_rest, "only float weights may be a pair along k");
  require(takes(recipe), "the tiled kernels take FP8 only with scales, and for both factors");
  require(!plan.native_fp8 || recipe.mma == MmaInput::kFp8, "only FP8 runs on the FP8 tensor cores");
  require(bool(plan.written) == (product.scatter && !product.atomic), "exactly a unique scatter needs written");
  expect(plan.written, {DType::kUInt8}, {product.out.rows()});
  if (plan.native_fp8) require_fp8_mma(stream);
  require(!is_tiny(plan.tokens) || !product.activation || product.transpose_w == bool(product.d_pre),
          "tiny tiles take no layer whose weights are [n, k]");
  expect(product.row_dots, {DType::kFloat32}, {ceil_div(params.n, plan.channels), kAnyLength});
  require(plan.vector == 1 || has_aligned_rows(product, params), "these rows need a variant with narrow loads");
}

template <class Element, class R>
auto launcher(const Plan& plan, Order order) {
  if constexpr (!R::kIsQuantized) {
    if (order == Order::kKN) return &launch_product<Element, R, Order::kKN, false>;
  }
  if constexpr (R::kRecipe.mma == MmaInput::kFp8) {
    if (plan.native_fp8) return &launch_product<Element, R, Order::kNK, /*kNativeFp8=*/true>;
  }
  return &launch_product<Element, R, Order::kNK, false>;
}

void multiply(Stream stream, const Plan& plan, const Product& product, ProductParams params) {
  const Groups& groups = params.groups;
  params.strips = ceil_div(params.n, strip_width(params, plan.channels));
  const int blocks =
      count_blocks(stream, most_row_tiles(groups.num_sizes + 1, groups.rows, plan.tokens) * params.strips, plan.tokens);
  params.edges = find_edges(stream, groups, plan.edges, plan.tokens, /*covers_all_rows=*/!product.scatter,
                            product.atomic && !product.c ? product.out : Tensor{});
  if (blocks == 0) return;
  const bool adds_fours =
      product.atomic && product.recipe() == kW16A16 && is_tiny(plan.tokens) && plan.vector == 8 && params.n % 4 == 0;
  if (adds_fours && plan.on_hopper && device_facts(stream.device).has_vector_atomics) {
    return launch_tiny_scatter(stream, plan, product, params, blocks);
  }
  with_recipe(product, [&]<class R>(R) {
    with_element_of<R>(product.element, [&]<class Element>(Element) {
      if constexpr (takes(R::kRecipe)) launcher<Element, R>(plan, order_of(product))(stream, plan, params, blocks);
    });
  });
}

OuterFactor factor_of(const Tensor& matrix, const Tensor& index, int first_column, int64_t columns) {
  return {matrix.as<char>() + first_column * size_of(matrix.dtype), index.as<int>(), int(matrix.rows()), int(columns),
          int(matrix.columns())};
}

}  // namespace

void launch(Stream stream, const Plan& plan, const Product& product) {
  if (product.out.size() == 0) return;
  ProductParams params{params_of(product)};
  params.written = plan.written.as<uint8_t>();
  params.second_w = product.w_rest.values.data;
  if (product.w_rest) params.k /= 2;
  if (product.d_pre) params.derivative = {product.d_pre, product.row_dots.as<float>(), product.activation->gated};
  check(stream, plan, product, params);

  // Atomic adds start from `beta * c`. After a unique scatter, only the rows that it missed still need that.
  if (product.atomic && product.c) fill(stream, product.element, params);
  if (plan.written) clear(stream, plan.written);
  multiply(stream, plan, product, params);
  if (plan.written) fill(stream, product.element, params);
}

void launch(Stream stream, const Plan& plan, const WeightGradient& gradient) {
  const Tensor &a = gradient.a, &b = gradient.b, &out = gradient.out;
  require(plan.tokens > 0 && plan.channels > 0, "a tile's sides must be positive");
  const int starts = gradient.first_a_column | gradient.first_b_column;
  require(plan.vector == 1 || (a.columns() | b.columns() | out.columns() | starts) % (16 / size_of(a.dtype)) == 0,
          "these rows need a variant with narrow loads");
  GradientParams params{.product = {.a = factor_of(a, gradient.a_index, gradient.first_a_column, out.rows()),
                                    .b = factor_of(b, gradient.b_index, gradient.first_b_column, out.columns()),
                                    .alpha = gradient.alpha.as<float>(),
                                    .out = out,
                                    .c = gradient.c.as<float>(),
                                    .beta = gradient.beta.as<float>()},
                        .row_tiles = ceil_div(int(out.rows()), plan.tokens),
                        .strips = ceil_div(int(out.columns()), plan.channels)};
  const int blocks = count_blocks(stream, out.matrices() * params.row_tiles * params.strips, plan.tokens);
  if (blocks == 0) return;
  params.edges = find_edges(stream, Groups::of(gradient), plan.edges, /*tokens=*/0, /*covers_all_rows=*/false);
  with_float(a.dtype, [&]<class Element>(Element) { launch_gradient<Element>(stream, plan, params, blocks); });
}

}  // namespace jax_cutlass::tiled
