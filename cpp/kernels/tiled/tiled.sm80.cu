// Turns each kind of grouped product into kernel parameters and a grid.

#include "kernels/tiled/tiled.h"

#include <algorithm>

#include "kernels/arch/device.h"
#include "kernels/mma/tile_terms.cuh"
#include "kernels/tiled/params.cuh"

namespace jax_cutlass::tiled {

// In tiny.sm90a.cu.
void launch_tiny_scatter(Stream stream, const Plan& plan, const Product& product, const ProductParams& params,
                         int blocks);

namespace {

constexpr int kAda = 89, kHopper = 90, kFillWarps = 8;

// Gives `beta * c`, or 0, to the rows that are not marked as written.
template <class Element>
__global__ void __launch_bounds__(32 * kFillWarps) fill_kernel(const __grid_constant__ ProductParams p) {
  const int64_t row = int64_t{blockIdx.x} * kFillWarps + threadIdx.x / 32;
  if (row < p.out_rows && !(p.written && p.written[row])) fill_row<Element>(p, row, beta_of(p));
}

void fill(Stream stream, DType element, const ProductParams& params) {
  with_element(element, [&]<class Element>(Element) {
    fill_kernel<Element><<<ceil_div(params.out_rows, kFillWarps), 32 * kFillWarps, 0, stream.handle>>>(params);
  });
  check_cuda(cudaGetLastError(), "launching the fill of a scatter's rows");
}

void clear(Stream stream, const Tensor& tensor) {
  check_cuda(cudaMemsetAsync(tensor.data, 0, tensor.size() * size_of(tensor.dtype), stream.handle), "clearing rows");
}

Product product_of(const Schedule& schedule, const Factors& factors, const Tensor& out) {
  return {.x = factors.x,
          .gather = factors.gather,
          .w = factors.w,
          .transpose_w = factors.transpose_w,
          .quantization = factors.quantization,
          .element = factors.element,
          .group_sizes = schedule.group_sizes,
          .group_offset = schedule.group_offset,
          .out = out};
}

void multiply(Stream stream, const Plan& plan, const Product& product, ProductParams params) {
  const Pairing pairing = pairing_of(product);
  const bool is_16_bit = pairing == Pairing::kKN || pairing == Pairing::kNK;
  require(is_16_bit || !params.second_w, "only 16-bit weights may be a pair along k");
  require(plan.vector == 1 || has_aligned_rows(product, params), "these rows need a variant with narrow loads");
  require(pairing != Pairing::kFp8, "FP8 weights need FP8 tokens");
  require(!plan.native_fp8 || device_facts(stream.device).compute_capability >= kAda,
          "this program was lowered for a GPU with FP8 tensor cores: lower it again on the GPU that runs it");

  const Groups& groups = params.groups;
  params.strips = ceil_div(params.n, strip_width(params, plan.channels));
  const int blocks =
      count_blocks(stream, most_row_tiles(groups.num_sizes + 1, groups.rows, plan.tokens) * params.strips, plan.tokens);
  params.edges = find_edges(stream, groups, plan.edges, plan.tokens, /*covers_all_rows=*/!product.scatter,
                            product.atomic && !product.c ? product.out : Tensor{});
  if (blocks == 0) return;
  const bool adds_fours = product.atomic && is_tiny(plan.tokens) && plan.vector == 8 && params.n % 4 == 0;
  if (adds_fours && plan.on_hopper && device_facts(stream.device).compute_capability == kHopper) {
    return launch_tiny_scatter(stream, plan, product, params, blocks);
  }
  with_element(product.element, [&]<class Element>(Element) {
    const auto launcher = pairing == Pairing::kKN     ? launch_product<Element, Pairing::kKN>
                          : pairing == Pairing::kNK   ? launch_product<Element, Pairing::kNK>
                          : pairing == Pairing::kInt4 ? launch_product<Element, Pairing::kInt4>
                          : plan.native_fp8           ? launch_product<Element, Pairing::kFp8Native>
                                                      : launch_product<Element, Pairing::kFp8Both>;
    launcher(stream, plan, params, blocks);
  });
}

OuterFactor factor_of(const Tensor& matrix, const Tensor& index, int first_column, int64_t columns) {
  return {matrix.as<uint16_t>() + first_column, index.as<int>(), int(matrix.rows()), int(columns),
          int(matrix.columns())};
}

}  // namespace

void launch(Stream stream, const Plan& plan, const GroupedProduct& problem) {
  if (problem.out.size() == 0) return;
  Product product = product_of(problem.schedule, problem.factors, problem.out);
  product.bias = problem.bias;
  product.row_scale = problem.row_scale;
  product.alpha = problem.alpha;
  product.c = problem.c;
  product.beta = problem.beta;
  product.scatter = problem.scatter;
  product.atomic = problem.scatter && !problem.written;
  require(problem.out.matrices() == 1, "the tiled kernels do not split k");
  require(!product.atomic || problem.out.dtype == DType::kFloat32, "an atomic scatter needs a float32 output");

  ProductParams params{params_of(product)};
  params.written = problem.written.as<uint8_t>();
  params.second_w = problem.factors.second_w.data;
  if (params.second_w) params.k /= 2;

  // Atomic adds start from `beta * c`. After a unique scatter, only the rows that it missed still need that.
  if (product.atomic && problem.c) fill(stream, product.element, params);
  if (problem.written) clear(stream, problem.written);
  multiply(stream, plan, product, params);
  if (problem.written) fill(stream, product.element, params);
}

void launch(Stream stream, const Plan& plan, const ActivatedProduct& problem) {
  Product product = product_of(problem.schedule, problem.factors, problem.out);
  require(pairing_of(product) != Pairing::kNK, "an activated product's 16-bit weights must be [k, n]");
  product.bias = problem.bias;
  product.activation = problem.activation;
  product.gated = problem.gated;
  product.w_up = problem.factors.second_w;
  product.bias_up = problem.second_bias;
  product.pre = problem.pre;
  multiply(stream, plan, product, {params_of(product)});
}

void launch(Stream stream, const Plan& plan, const ActivationGradient& problem) {
  Product product = product_of(problem.schedule, problem.factors, problem.scaled_activation);
  require(product.transpose_w && pairing_of(product) != Pairing::kInt4, "a gradient takes [n, k] weights, and no INT4");
  require(problem.row_dots.rows() == ceil_div<int64_t>(product.out.columns(), plan.channels),
          "row_dots needs a row for each strip of columns");
  product.row_scale = problem.row_scale;
  product.pre = problem.pre;
  ProductParams params{params_of(product)};
  params.activation = problem.activation;
  params.derivative = {problem.d_pre, problem.row_dots.as<float>(), problem.gated};
  multiply(stream, plan, product, params);
}

void launch(Stream stream, const Plan& plan, const WeightGradient& problem) {
  const Tensor &a = problem.a, &b = problem.b, &out = problem.out, &sizes = problem.schedule.group_sizes;
  require(plan.vector == 1 || (a.columns() | b.columns() | out.columns() | problem.first_b_column) % 8 == 0,
          "these rows need a variant with narrow loads");
  GradientParams params{.product = {.a = factor_of(a, problem.a_index, 0, out.rows()),
                                    .b = factor_of(b, problem.b_index, problem.first_b_column, out.columns()),
                                    .alpha = problem.alpha.as<float>(),
                                    .out = out},
                        .row_tiles = ceil_div(int(out.rows()), plan.tokens),
                        .strips = ceil_div(int(out.columns()), plan.channels)};
  const int blocks = count_blocks(stream, out.matrices() * params.row_tiles * params.strips, plan.tokens);
  if (blocks == 0) return;
  const Groups groups{.sizes = sizes.as<int>(),
                      .offset = problem.schedule.group_offset.as<int>(),
                      .num_sizes = int(sizes.size()),
                      .num_local = int(out.matrices()),
                      .rows = int(problem.a_index ? problem.a_index.size() : a.rows())};
  params.edges = find_edges(stream, groups, plan.edges, /*tokens=*/0, /*covers_all_rows=*/false);
  with_element(a.dtype, [&]<class Element>(Element) { launch_gradient<Element>(stream, plan, params, blocks); });
}

}  // namespace jax_cutlass::tiled
