// Turns a `Product` into kernel parameters and a grid.

#include "kernels/streamer/streamer.h"

#include <algorithm>
#include <limits>

#include "kernels/common/device.h"
#include "kernels/streamer/params.cuh"

namespace jax_cutlass::streamer {

// In launch.cuh.
template <class Element>
void launch_kernels(Stream stream, const Params& params, const Variant& variant, int blocks);

namespace {

constexpr int kHopper = 90;

Format format_of(const Product& product) {
  if (product.w.dtype == DType::kInt32) return Format::kInt4;
  if (is_fp8(product.w.dtype)) return is_fp8(product.x.dtype) ? Format::kFp8Both : Format::kFp8;
  return product.transpose_w ? Format::kNK : Format::kKN;
}

const Variant& find_variant(const Product& product, const Params& params) {
  const bool aligned = params.k % (is_fp8(product.w.dtype) ? 16 : 8) == 0 && (product.transpose_w || params.n % 8 == 0);
  const Plan& plan = product.plan;
  for (const Variant& variant : kVariants) {
    if (variant.format == format_of(product) && variant.tokens == plan.tokens && variant.channels == plan.channels &&
        variant.depth == plan.depth && (aligned || variant.vector == 1)) {
      return variant;
    }
  }
  throw std::invalid_argument("the streamer has no variant with this tile for these operands");
}

// The up half of `joined`, which starts after `n` elements.
char* up_half(const Tensor& joined, int64_t n) { return joined.as<char>() + n * size_of(joined.dtype); }

void describe_quantized(const Product& product, Params& params) {
  const Tensor &w = product.w, *scales = product.quantization.w_scales, *zeros = product.quantization.zero_points;
  const bool joined = product.gated && !product.w_up, int4 = w.dtype == DType::kInt32;
  require(product.transpose_w && scales[0], "the streamer's quantized weights need scales, and k last");
  require(!joined || params.n % kInt4Channels == 0, "joined quantized halves must be multiples of 16 wide");
  const int64_t up_row = int4 ? params.n / kInt4Channels : params.n;
  if (joined) params.w_up = up_half(w, up_row * w.columns());
  if (!int4) {
    params.fp8_scales[0] = BlockScales::of_blocks(scales[0], 0);
    params.fp8_scales[1] = joined ? BlockScales::of_blocks(scales[0], params.n) : BlockScales::of_blocks(scales[1], 0);
    params.x_scales = BlockScales::of_x(product.quantization);
    return;
  }
  auto up = [&](const Tensor* halves) {
    return joined && halves[0] ? up_half(halves[0], up_row * halves[0].columns()) : halves[1].as<char>();
  };
  params.int4 = {.format = Int4Scales(product.quantization),
                 .scales = {scales[0].as<char>(), up(scales)},
                 .zero_points = {zeros[0].as<char>(), up(zeros)},
                 .pitch = int(scales[0].columns()),
                 .group_stride = scales[0].rows() * scales[0].columns()};
}

Params params_of(const Product& product) {
  const Tensor &w = product.w, &bias = product.bias;
  Params params{.k = int(product.x.columns()),
                .n = int(product.out.columns()),
                .groups = {.sizes = product.group_sizes.as<int>(),
                           .offset = product.group_offset.as<int>(),
                           .num_sizes = int(product.group_sizes.size()),
                           .num_local = int(w.matrices()),
                           .rows = int(product.gather ? product.gather.size() : product.x.rows())},
                .partials = product.plan.partials.as<float>(),
                .x = product.x.data,
                .gather = product.gather.as<int>(),
                .x_rows = int(product.x.rows()),
                .w = w.data,
                .w_up = product.w_up.data,
                .w_pitch = int(w.columns() * size_of(w.dtype) / 2),
                .w_stride = w.rows() * w.columns() * size_of(w.dtype) / 2,
                .bias = bias,
                .bias_up = product.bias_up,
                .bias_pitch = int(bias.columns()),
                .row_scale = product.row_scale.as<float>(),
                .alpha = product.alpha.as<float>(),
                .beta = product.beta.as<float>(),
                .scatter = product.scatter.as<int>(),
                .atomic = product.atomic,
                .activated = product.activation.has_value(),
                .gated = product.gated,
                .activation = product.activation.value_or(Activation::kRelu),
                .c = product.c,
                .pre = product.pre,
                .out = product.out,
                .out_rows = int(product.out.rows())};
  if (product.gated && !product.w_up) params.w_up = up_half(w, params.n);
  if (size_of(w.dtype) != 2) describe_quantized(product, params);
  if (product.gated && bias && !product.bias_up) {
    params.bias_up = bias;
    params.bias_up.data = up_half(bias, params.n);
  }
  return params;
}

// The most tiles along m that any group sizes can make: each group's first row opens one, and then every `tokens`.
int64_t most_row_tiles(const Groups& groups, int tokens) {
  if (!groups.sizes) return int64_t{groups.num_local} * ceil_div(groups.rows / groups.num_local, tokens);
  const int opened = std::min(groups.num_local, groups.rows);
  return opened + (groups.rows - opened) / tokens;
}

}  // namespace

void launch(Stream stream, const Product& product) {
  require(product.w.size() > 0 && product.out.size() > 0, "the streamer takes no empty weights or results");
  require(!product.gated || format_of(product) != Format::kNK, "a gated product's 16-bit weights must be [k, n]");
  Params params = params_of(product);
  require(params.groups.rows > 0 && (!product.group_sizes || params.groups.sizes), "the streamer needs rows and sizes");
  require(product.group_sizes || params.groups.rows % params.groups.num_local == 0,
          "equal groups must divide the rows");

  const DeviceFacts& device = device_facts(stream.device);
  const int split = product.plan.split;
  require(split >= 1 && split <= (params.partials ? 1 : kMaxSplit), "the split of k is out of range");
  require(split == 1 || device.compute_capability == kHopper,
          "this program was lowered for a Hopper GPU: lower it again on the GPU that runs it");

  const Variant& variant = find_variant(product, params);
  require(variant.has_stream_k() || !params.partials, "this variant has no stream-K");
  params.split = split;
  params.strips = ceil_div(params.n, strip_width(params, variant.channels));
  params.equal_rows = params.groups.rows / params.groups.num_local;
  params.equal_row_tiles = std::max(1, ceil_div(params.equal_rows, variant.tokens));
  params.steps = ceil_div(params.k, variant.depth);
  const int64_t most_tiles = most_row_tiles(params.groups, variant.tokens) * params.strips.divisor;
  require(most_tiles <= std::numeric_limits<int>::max() / kMaxSplit / (params.steps + 1),
          "the product has too many tiles for the streamer");
  params.tile_blocks = params.partials ? product.plan.partials.matrices() : most_tiles * split;

  const bool may_miss_rows = (product.group_sizes || product.scatter) && !product.atomic;
  const int fill_blocks = std::min(ceil_div(params.out_rows, variant.threads() / 32), 2 * device.multiprocessors);
  const int blocks = params.tile_blocks + (may_miss_rows ? ceil_div(fill_blocks, split) * split : 0);
  with_element(product.element,
               [&]<class Element>(Element) { launch_kernels<Element>(stream, params, variant, blocks); });
}

}  // namespace jax_cutlass::streamer
