// Turns a `Product` into kernel parameters and a grid.

#include "kernels/streamer/streamer.h"

#include <algorithm>
#include <limits>

#include "kernels/arch/launch.h"
#include "kernels/common/contract.h"
#include "kernels/streamer/shared_expert.cuh"
#include "kernels/streamer/stream_k.cuh"
#include "kernels/streamer/wgmma/variants.h"

namespace jax_cutlass::streamer {

// launch.cuh defines this, and instances/ instantiates it.
template <class Element, class R>
void launch_kernels(Stream stream, const Params& params, const Variant& variant, int blocks);

// wgmma/launch.cuh defines this, and instances/ instantiates it.
template <class R>
void launch_with_wgmma(Stream stream, const Plan& plan, const Product& product, const Params& params);

namespace {

const Variant& find_variant(const Plan& plan, const Product& product, const Params& params) {
  const bool aligned = has_aligned_rows(product, params);
  for (const Variant& variant : kVariants) {
    if (variant.recipe == product.recipe() && variant.order() == order_of(product) && variant.tokens == plan.tokens &&
        variant.channels == plan.channels && variant.depth == plan.depth && (aligned || variant.vector == 1)) {
      return variant;
    }
  }
  throw std::invalid_argument("the streamer has no variant with this tile for these operands");
}

int64_t most_row_tiles(const Params& params, int tokens) {
  const Groups& groups = params.groups;
  if (params.row_groups) return groups.rows;
  if (groups.sizes) return mma::most_row_tiles(groups.num_local, groups.rows, tokens);
  return int64_t{groups.num_local} * ceil_div(groups.rows / groups.num_local, tokens);
}

template <class R>
void launch_with_mma(Stream stream, const Plan& plan, const Product& product, const Params& params) {
  const Variant& variant = find_variant(plan, product, params);
  require(variant.has_stream_k || !params.partials, "this variant has no stream-K");
  const int fill_blocks =
      std::min(ceil_div(params.out_rows, variant.threads() / 32), 2 * device_facts(stream.device).multiprocessors);
  const int blocks = params.tile_blocks + (params.may_miss_rows ? ceil_div(fill_blocks, plan.split) * plan.split : 0);
  with_element_of<R>(product.element,
                     [&]<class Element>(Element) { launch_kernels<Element, R>(stream, params, variant, blocks); });
  if (params.partials) finish_shared_tiles(stream, product.element, params, plan.tokens, plan.channels);
}

// `out` is `c` itself, unless XLA has lost that alias.
void start_from_c(Stream stream, const Product& product) {
  const Tensor &c = product.c, &out = product.out;
  require(c.dtype == DType::kFloat32 && !product.beta, "the streamer's atomic scatter needs a float32 c and no beta");
  if (c.data != out.data) enqueue_copy(stream, out.data, c.data, out.bytes());
}

ParamsWithShared with_shared(const Plan& plan, const Product& product, const Params& others) {
  ParamsWithShared params{others};
  params.shared = params_of(shared_product(plan, product));
  params.shared.out_rows = others.groups.rows + plan.shared_rows;
  params.shared_rows = plan.shared_rows;
  params.first_shared_x_row = product.gather ? 0 : others.groups.rows;
  params.shared_row_tiles = ceil_div(plan.shared_rows, plan.tokens);
  params.shared_tiles = params.shared_row_tiles.divisor * params.strips.divisor;
  if (!params.partials) params.tile_blocks += params.shared_tiles * plan.split;
  return params;
}

}  // namespace

Product shared_product(const Plan& plan, const Product& product) {
  const Factor &w = plan.shared_w, &others = product.w;
  const int64_t x_rows = product.x.values.rows();
  require(
      (product.group_sizes || plan.row_groups) && !(product.c || product.scatter || product.row_scale || product.pre),
      "only a layer's plain products take a shared expert");
  require(plan.shared_rows > 0 && (product.gather ? x_rows == plan.shared_rows : x_rows > plan.shared_rows),
          "x must have the shared expert's rows");
  require(w.values.matrices() == 1 && w.is_stored_like(others) && bool(plan.shared_w_up) == bool(product.w_up),
          "a shared expert must be stored as the others are");
  Product shared = product;
  shared.w = w, shared.w_up = plan.shared_w_up;
  shared.group_sizes = shared.gather = shared.bias = shared.bias_up = {};
  if (product.gather) shared.out.dims[0] = plan.shared_rows;
  shared.check();
  return shared;
}

void launch(Stream stream, const Plan& plan, const Product& product) {
  require(stream.overlap == Overlap::kNone || !(product.c || product.scatter), "this product cannot overlap");
  require(product.w.values.size() > 0 && product.out.size() > 0, "the streamer takes no empty weights or results");
  require(!product.w_rest && !product.d_pre, "the streamer takes no backward products");
  require(plan.tokens > 0 && plan.channels > 1 && plan.depth > 0, "a tile's sides must be positive");
  expect(plan.partials, {DType::kFloat32}, {kAnyLength, 2, int64_t{plan.tokens} * plan.channels});
  Params params{params_of(product)};
  params.partials = plan.partials.as<float>();
  if (plan.shared_w && !product.gather) params.out_rows = params.groups.rows -= plan.shared_rows;
  require(params.groups.rows > 0 && (!product.group_sizes || params.groups.sizes), "the streamer needs rows and sizes");
  require(product.group_sizes || plan.row_groups || params.groups.rows % params.groups.num_local == 0,
          "equal groups must divide the rows");
  expect(plan.row_groups, {DType::kInt32}, {params.groups.rows});
  require(!plan.row_groups ||
              (params.groups.rows <= 32 && !(product.group_sizes || product.group_offset || product.scatter)),
          "a group for each row takes at most 32 rows, and no sizes, offset or scatter");
  require(!(plan.row_groups && product.gather) || params.x_rows == 1, "a group for each row gathers from one token");
  params.row_groups = plan.row_groups.as<int>();
  if (plan.row_groups) params.gather = nullptr;

  const int split = plan.split;
  require(split >= 1 && split <= (params.partials ? 1 : kMaxSplit), "the split of k is out of range");
  if (split > 1) require_clusters(stream);
  if (plan.wgmma) require_wgmma(stream);

  params.starts_early = stream.overlap == Overlap::kAllButRows;
  params.awaits_groups = stream.overlap == Overlap::kSetup && plan.row_groups;
  params.next_overlaps = stream.next_overlaps;
  params.split = split;
  const int width = strip_width(params, plan.channels);
  require(!plan.first_column || (plan.wgmma && plan.first_column % width == 0 && plan.first_column > 0 &&
                                 plan.first_column < params.n && !(product.group_sizes || plan.row_groups)),
          "only the wgmma streamer takes the last strips alone, and only of equal groups");
  params.first_strip = plan.first_column / width;
  params.strips = ceil_div(params.n - plan.first_column, width);
  params.equal_rows = params.groups.rows / params.groups.num_local;
  params.equal_height = tile_height(params.equal_rows, plan.tokens);
  params.equal_row_tiles = std::max(1, ceil_div(params.equal_rows, plan.tokens));
  params.steps = ceil_div(params.k, plan.depth);
  const int64_t most_tiles = most_row_tiles(params, plan.tokens) * params.strips.divisor;
  require(most_tiles <= std::numeric_limits<int>::max() / kMaxSplit / (params.steps + 1),
          "the product has too many tiles for the streamer");
  params.tile_blocks = params.partials ? plan.partials.matrices() : most_tiles * split;
  params.may_miss_rows = ((product.group_sizes && !product.skips_tail) || product.scatter) && !product.atomic;
  params.is_simple = !(product.group_sizes || plan.row_groups || params.may_miss_rows) &&
                     (stream.overlap == Overlap::kNone || plan.first_column);
  if (plan.shared_w) return launch_with_shared(stream, plan, product, with_shared(plan, product, params));
  if (product.atomic) start_from_c(stream, product);
  with_recipe(product, [&]<class R>(R) {
    if constexpr (R::kRecipe == kW4A16 && IsFp4<typename R::Codec>) {
      if (plan.wgmma && product.element == DType::kFloat16) {
        return launch_with_wgmma<W4A16<InFloat16<typename R::Codec>>>(stream, plan, product, params);
      }
    }
    if constexpr (has_rows(kWgmmaVariants, R::kRecipe) && !std::is_same_v<R, W4A8<Mxfp4>>) {
      if (plan.wgmma) return launch_with_wgmma<R>(stream, plan, product, params);
    }
    if constexpr (has_rows(kVariants, R::kRecipe)) {
      if (!plan.wgmma) return launch_with_mma<R>(stream, plan, product, params);
    }
    throw std::invalid_argument("the streamer has no variant of this kind for these operands");
  });
}

}  // namespace jax_cutlass::streamer
