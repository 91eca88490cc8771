#include "kernels/product.h"

#include "kernels/common/contract.h"

namespace jax_cutlass {
namespace {

int64_t in_whole_blocks(int64_t length) { return ceil_div<int64_t>(length, kFp8Block) * kFp8Block; }

void check_groups(const Tensor& sizes, const Tensor& offset) {
  expect(sizes, {DType::kInt32}, {kAnyLength});
  expect(offset, {DType::kInt32}, {});
}

void check_options(const Product& p) {
  require(p.element == DType::kBFloat16 || p.element == DType::kFloat16 ||
              (p.element == DType::kFloat32 && p.recipe() == kTf32),
          "operands must be bfloat16 or float16, or float32 if neither is quantized");
  require(!p.atomic || (p.scatter && p.out.dtype == DType::kFloat32), "an atomic scatter needs a float32 output");
  require(p.out || (p.pre && !p.d_pre && !p.scales), "only a product that keeps its pre-activation may lack out");
  require(p.activation || !(p.pre || p.d_pre), "only an activation has a pre-activation");
  require(!p.activation || !(p.c || p.scatter || p.alpha || p.w_rest || p.out.matrices() != 1),
          "an activation takes no c, scatter or alpha, and all of k");
  require(p.has_halves() || !(p.w_up || p.bias_up), "only a gated activation has up halves");
  require(!p.bias_up || p.bias, "the up half of a bias needs its gate half");
  require(bool(p.d_pre) == bool(p.row_dots) && (!p.d_pre || (p.pre && p.row_scale && !p.bias)),
          "an activation's gradient needs pre, row_scale and row_dots, and takes no bias");
  require(!p.scales || (p.activation && p.recipe().scaling == Scaling::kBlocks),
          "only an FP8 activation quantizes its result");
  require(bool(p.quantized_d_pre) == (p.scales && p.d_pre), "a quantized gradient and its scales go together");
}

void check_weights(const Product& p, const Factor& w) {
  const Recipe recipe = p.recipe();
  int64_t k = p.x.values.columns() / (p.w_rest ? 2 : 1);
  // TMA stands in for the rest of a part's last block.
  if (p.w_rest && recipe.scaling == Scaling::kBlocks && in_whole_blocks(w.values.columns()) == k)
    k = w.values.columns();
  int64_t channels = int64_t{p.columns()} * (p.has_joined_halves() ? 2 : 1);
  // The persistent kernel pads its result to multiples of 8, and TMA stands in for the channels that FP8 then lacks.
  if (recipe.w_bits == 8 && ceil_div<int64_t>(w.values.rows(), 8) * 8 == channels) channels = w.values.rows();
  require(p.transpose_w || !recipe.is_quantized(), "quantized weights must have k last");
  require(recipe.scaling != Scaling::kBlocks || w.channel_scales || w.block_rows == kFp8Block,
          "FP8 weights need blocks of 128 x 128, or a scale for each channel");
  require(!(w.channel_scales || recipe.scaling == Scaling::kGroups) || !(p.w_rest || p.d_pre),
          "a gradient takes no such weights");
  p.transpose_w ? w.check(p.element, p.num_groups(), channels, k) : w.check(p.element, p.num_groups(), k, channels);
}

void check_factors(const Product& p) {
  require(!p.x.channel_scales, "only weights have channel scales");
  p.x.check(p.element, 1, p.x.values.rows(), p.x.values.columns());
  require(!p.w_rest || p.x.values.columns() % 2 == 0, "weights in two parts need an even k");
  check_weights(p, p.w);

  const Factor& second = p.second_w();
  if (!second) return;
  require(second.is_stored_like(p.w), "the two weights of a pair must be stored alike");
  check_weights(p, second);
}

}  // namespace

Tensor Product::second_bias() const {
  Tensor half = bias_up ? bias_up : bias;
  if (has_halves() && !bias_up && half.data) half.data = half.as<char>() + int64_t{columns()} * size_of(half.dtype);
  return half;
}

Factor Product::quantized_output() const {
  if (!scales) return {};
  return {.format = Format::kFp8, .values = d_pre ? quantized_d_pre : out, .scales = scales, .block_rows = 1};
}

void Product::check() const {
  check_options(*this);
  check_factors(*this);
  check_groups(group_sizes, group_offset);
  const int64_t m = work_rows(), n = columns(), width = activation && activation->gated ? 2 * n : n;
  for (const Tensor& index : {gather, scatter}) expect(index, {DType::kInt32}, {m});
  expect(row_scale, {DType::kFloat32}, {m});
  for (const Tensor& scalar : {alpha, beta}) expect(scalar, {DType::kFloat32}, {});
  for (const Tensor& half : {bias, bias_up}) {
    expect(half, {element, DType::kFloat32}, {num_groups(), bias_up ? n : width});
  }
  expect(c, {element, DType::kFloat32}, {out.rows(), n});
  for (const Tensor& projection : {pre, d_pre}) expect(projection, {element}, {m, width});
  require(bool(update_rows) == bool(update_factor), "an update needs both its rows and its factor");
  expect(update_rows, {element}, {m, update_factor.rows()});
  expect(update_factor, {element}, {num_groups(), kAnyLength, has_halves() ? 2 * n : n});
  expect(row_dots, {DType::kFloat32}, {kAnyLength, m});
  if (scales) quantized_output().check(element, 1, m, d_pre && activation->gated ? 2 * in_whole_blocks(n) : n);
  if (scales && !d_pre) return;
  if (activation) return expect(out, {element}, {m, n});
  expect(out, {element, DType::kFloat32}, {kAnyLength, scatter ? kAnyLength : m, n});
}

void WeightGradient::check() const {
  check_groups(group_sizes, group_offset);
  const int64_t m = work_rows();
  expect(a, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {kAnyLength, kAnyLength});
  expect(b, {a.dtype}, {b_index ? kAnyLength : m, kAnyLength});
  for (const Tensor& index : {a_index, b_index}) expect(index, {DType::kInt32}, {m});
  for (const Tensor& scalar : {alpha, beta}) expect(scalar, {DType::kFloat32}, {});
  require(!c || out.dtype == DType::kFloat32, "only a float32 gradient takes c");
  expect(c, {DType::kFloat32}, {out.matrices(), out.rows(), out.columns()});
  expect(out, {a.dtype, DType::kFloat32}, {kAnyLength, kAnyLength, kAnyLength});
  require(first_a_column >= 0 && first_a_column + out.rows() <= a.columns() && first_b_column >= 0 &&
              first_b_column + out.columns() <= b.columns(),
          "a or b lacks some of the gradient's columns");
}

}  // namespace jax_cutlass
