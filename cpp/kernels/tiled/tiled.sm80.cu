// Turns a product or a weight gradient into kernel parameters and a grid.

#include "kernels/arch/launch.h"
#include "kernels/tiled/tiled.h"

#include <algorithm>

#include "kernels/arch/device.h"
#include "kernels/common/contract.h"
#include "kernels/formats/codecs.h"
#include "kernels/mma/tile_terms.cuh"
#include "kernels/tiled/params.cuh"

namespace jax_cutlass::tiled {

// In tiny.sm90a.cu.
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
  with_element(element, [&]<class Element>(Element) {
    enqueue(stream, "launching the fill of a scatter's rows", fill_kernel<Element>,
            {ceil_div(params.out_rows, kFillWarps), 32 * kFillWarps}, params);
  });
}

void clear(Stream stream, const Tensor& tensor) { enqueue_clear(stream, tensor.data, tensor.bytes()); }

void check(Stream stream, const Plan& plan, const Product& product, const Params& params) {
  const Pairing pairing = pairing_of(product);
  require(plan.tokens > 0 && plan.channels > 1, "a tile's sides must be positive");
  require(bool(product.group_sizes), "the tiled kernels need the groups' sizes");
  require(product.w.format == Format::kFloat || !product.w_rest, "only 16-bit weights may be a pair along k");
  require(pairing != Pairing::kFp8, "FP8 weights need FP8 tokens");
  require(!plan.native_fp8 || pairing == Pairing::kFp8Both, "only FP8 runs on the FP8 tensor cores");
  require(bool(plan.written) == (product.scatter && !product.atomic), "exactly a unique scatter needs written");
  expect(plan.written, {DType::kUInt8}, {product.out.rows()});
  if (plan.native_fp8) require_fp8(stream);
  require(!is_tiny(plan.tokens) || !product.activation || product.transpose_w == bool(product.d_pre),
          "tiny tiles take no layer whose weights are [n, k]");
  expect(product.row_dots, {DType::kFloat32}, {ceil_div(params.n, plan.channels), kAnyLength});
  require(plan.vector == 1 || has_aligned_rows(product, params), "these rows need a variant with narrow loads");
}

template <class Element, class Codec>
auto launcher(const Plan& plan, Pairing pairing) {
  if constexpr (std::is_void_v<Codec>) {
    return pairing == Pairing::kKN   ? launch_product<Element, Pairing::kKN, void>
           : pairing == Pairing::kNK ? launch_product<Element, Pairing::kNK, void>
           : plan.native_fp8         ? launch_product<Element, Pairing::kFp8Native, void>
                                     : launch_product<Element, Pairing::kFp8Both, void>;
  } else {
    return &launch_product<Element, Pairing::kNibbles, Codec>;
  }
}

void multiply(Stream stream, const Plan& plan, const Product& product, ProductParams params) {
  const Groups& groups = params.groups;
  params.strips = ceil_div(params.n, strip_width(params, plan.channels));
  const int blocks =
      count_blocks(stream, most_row_tiles(groups.num_sizes + 1, groups.rows, plan.tokens) * params.strips, plan.tokens);
  params.edges = find_edges(stream, groups, plan.edges, plan.tokens, /*covers_all_rows=*/!product.scatter,
                            product.atomic && !product.c ? product.out : Tensor{});
  if (blocks == 0) return;
  const bool adds_fours = product.atomic && is_tiny(plan.tokens) && plan.vector == 8 && params.n % 4 == 0;
  if (adds_fours && plan.on_hopper && device_facts(stream.device).runs_hopper_code()) {
    return launch_tiny_scatter(stream, plan, product, params, blocks);
  }
  with_element(product.element, [&]<class Element>(Element) {
    with_codec(product.w, [&]<class Codec>() {
      launcher<Element, Codec>(plan, pairing_of(product))(stream, plan, params, blocks);
    });
  });
}

OuterFactor factor_of(const Tensor& matrix, const Tensor& index, int first_column, int64_t columns) {
  return {matrix.as<uint16_t>() + first_column, index.as<int>(), int(matrix.rows()), int(columns),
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
  require(plan.vector == 1 || (a.columns() | b.columns() | out.columns() | starts) % 8 == 0,
          "these rows need a variant with narrow loads");
  GradientParams params{.product = {.a = factor_of(a, gradient.a_index, gradient.first_a_column, out.rows()),
                                    .b = factor_of(b, gradient.b_index, gradient.first_b_column, out.columns()),
                                    .alpha = gradient.alpha.as<float>(),
                                    .out = out},
                        .row_tiles = ceil_div(int(out.rows()), plan.tokens),
                        .strips = ceil_div(int(out.columns()), plan.channels)};
  const int blocks = count_blocks(stream, out.matrices() * params.row_tiles * params.strips, plan.tokens);
  if (blocks == 0) return;
  params.edges = find_edges(stream, Groups::of(gradient), plan.edges, /*tokens=*/0, /*covers_all_rows=*/false);
  with_element(a.dtype, [&]<class Element>(Element) { launch_gradient<Element>(stream, plan, params, blocks); });
}

}  // namespace jax_cutlass::tiled
