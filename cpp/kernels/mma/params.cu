#include "kernels/mma/params.cuh"

namespace jax_cutlass::mma {
namespace {

// Returns the up half of `joined`, which starts after `n` elements.
char* up_half(const Tensor& joined, int64_t n) { return joined.as<char>() + n * size_of(joined.dtype); }

void describe_fp8(const Product& product, Params& params) {
  const Factor& w = product.w;
  const bool joined = product.has_joined_halves();
  require(w.values.rows() >= int64_t{params.n} * (1 + joined), "these kernels need every channel of the weights");
  require(!joined || params.n % 16 == 0, "the halves of joined FP8 weights must be multiples of 16 wide");
  params.fp8_scales[0] = BlockScales::of_blocks(w, 0);
  params.fp8_scales[1] = BlockScales::of_blocks(product.up_w(), product.first_up_channel());
  params.x_scales = BlockScales::of_x(product.x);
}

void describe_nibbles(const Product& product, Params& params) {
  const Factor& w = product.w;
  const bool joined = product.has_joined_halves();
  require(!joined || params.n % kUnitChannels == 0, "the halves of joined packed weights must be multiples of 16 wide");
  auto up = [&](Tensor Factor::* leaf) {
    const Tensor& gate = w.*leaf;
    return joined && gate ? up_half(gate, params.n / kUnitChannels * gate.columns()) : (product.w_up.*leaf).as<char>();
  };
  params.w_up = up(&Factor::values);
  const NibbleScales format(w);
  const int64_t pitch = format.count(w.scales);
  params.nibbles = {.format = format,
                    .scales = {w.scales.as<char>(), up(&Factor::scales)},
                    .zero_points = {w.zero_points.as<char>(), up(&Factor::zero_points)},
                    .pitch = int(pitch),
                    .group_stride = w.scales.rows() * pitch};
  if (w.overflow()) params.overflow = OverflowLists(w, product.up_w());
}

}  // namespace

Params params_of(const Product& product) {
  const Tensor &x = product.x.values, &w = product.w.values;
  const Recipe recipe = product.recipe();
  require(product.out.matrices() == 1, "only Hopper's large kernel leaves the parts of a split k apart");
  require(product.out.rows() < 1 << 30, "the result has 2**30 rows or more: split it");
  Params params{
      .k = int(x.columns()),
      .n = int(product.out.columns()),
      .groups = Groups::of(product),
      .x = x.data,
      .gather = product.gather.as<int>(),
      .x_rows = int(x.rows()),
      .x_pitch = int(x.columns()),
      .w = w.data,
      .w_up = product.w_up.values.data,
      .w_pitch = int(w.columns() * size_of(w.dtype) / 2),
      .w_stride = w.rows() * w.columns() * size_of(w.dtype) / 2,
      .bias = product.bias,
      .bias_up = product.second_bias(),
      .bias_pitch = int(product.bias.columns()),
      .row_scale = product.row_scale.as<float>(),
      .alpha = product.alpha.as<float>(),
      .beta = product.beta.as<float>(),
      .scatter = product.scatter.as<int>(),
      .atomic = product.atomic,
      .activated = product.activation && !product.d_pre,
      .gated = product.has_halves(),
      .activation = product.activation ? ActivationFunction(*product.activation) : ActivationFunction(),
      .c = product.c,
      .pre = product.pre,
      .out = product.out,
      .out_rows = int(product.out.rows()),
      .channel_scales = {ChannelScales(product.w), ChannelScales(product.up_w(), product.first_up_channel())}};
  if (product.has_joined_halves()) params.w_up = up_half(w, params.n * (product.transpose_w ? w.columns() : 1));
  if (recipe.scaling == Scaling::kBlocks) describe_fp8(product, params);
  if (recipe.scaling == Scaling::kGroups) describe_nibbles(product, params);
  return params;
}

bool has_aligned_rows(const Product& product, const Params& params) {
  // Packed weights are padded to whole units, so only x's rows count then.
  const Recipe recipe = product.recipe();
  const int bits = recipe.scaling == Scaling::kGroups ? recipe.x_bits : std::min(recipe.x_bits, recipe.w_bits);
  return params.k % (128 / bits) == 0 && (product.transpose_w || params.n % (128 / bits) == 0);
}

// Each group's first row opens a tile, and so does every `tokens`th after it.
int64_t most_row_tiles(int groups, int rows, int tokens) {
  const int opened = std::min(groups, rows);
  return opened + (rows - opened) / tokens;
}

}  // namespace jax_cutlass::mma
