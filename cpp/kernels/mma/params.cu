#include "kernels/mma/params.cuh"

namespace jax_cutlass::mma {
namespace {

// The up half of `joined`, which starts after `n` elements.
char* up_half(const Tensor& joined, int64_t n) { return joined.as<char>() + n * size_of(joined.dtype); }

void describe_quantized(const Product& product, Params& params) {
  const Tensor &w = product.w, *scales = product.quantization.w_scales, *zeros = product.quantization.zero_points;
  const bool joined = product.gated && !product.w_up, int4 = w.dtype == DType::kInt32;
  require(product.transpose_w && scales[0], "quantized weights need scales, and k last");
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

}  // namespace

Pairing pairing_of(const Product& product) {
  if (product.w.dtype == DType::kInt32) return Pairing::kInt4;
  if (is_fp8(product.w.dtype)) return is_fp8(product.x.dtype) ? Pairing::kFp8Both : Pairing::kFp8;
  return product.transpose_w ? Pairing::kNK : Pairing::kKN;
}

Params params_of(const Product& product) {
  const Tensor &w = product.w, &bias = product.bias;
  require(!product.gated || pairing_of(product) != Pairing::kNK, "a gated product's 16-bit weights must be [k, n]");
  require(product.out.rows() < 1 << 30, "the result has 2**30 rows or more: split it");
  Params params{.k = int(product.x.columns()),
                .n = int(product.out.columns()),
                .groups = {.sizes = product.group_sizes.as<int>(),
                           .offset = product.group_offset.as<int>(),
                           .num_sizes = int(product.group_sizes.size()),
                           .num_local = int(w.matrices()),
                           .rows = int(product.gather ? product.gather.size() : product.x.rows())},
                .x = product.x.data,
                .gather = product.gather.as<int>(),
                .x_rows = int(product.x.rows()),
                .x_pitch = int(product.x.columns()),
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

bool has_aligned_rows(const Product& product, const Params& params) {
  return params.k % (is_fp8(product.w.dtype) ? 16 : 8) == 0 && (product.transpose_w || params.n % 8 == 0);
}

// Each group's first row opens a tile, and then every `tokens`.
int64_t most_row_tiles(int groups, int rows, int tokens) {
  const int opened = std::min(groups, rows);
  return opened + (rows - opened) / tokens;
}

}  // namespace jax_cutlass::mma
