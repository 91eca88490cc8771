// Reads a conversion of weights between floats and a quantized format.

#include "ffi/operations.h"
#include "kernels/quantize/convert.h"

namespace jax_cutlass::ffi {
namespace {

Conversion read_conversion(Arguments& a, const Factor& quantized, const Tensor& floats) {
  return {.quantized = quantized,
          .floats = floats,
          .k_last = a.flag("k_last"),
          .n = a.integer("n"),
          .k = a.integer("k"),
          .order = a.optional_operand("order")};
}

}  // namespace

Launch read_encode(Arguments& a) {
  const Tensor scales = a.optional_result("scales"), global_scale = a.optional_result("global_scale");
  const Factor quantized{.format = a.choice<Format>("w_format", kFormatNames),
                         .values = a.result("values"),
                         .scales = scales ? scales : a.operand("w_scales"),
                         .zero_points = scales ? a.optional_result("zero_points") : a.optional_operand("w_zero_points"),
                         .block_rows = a.integer_or("w_block_rows", kFp8Block),
                         .group_size = a.integer_or("w_group_size", 0),
                         .channel_scales = global_scale ? global_scale : a.optional_operand("w_channel_scales")};
  const Encode problem{read_conversion(a, quantized, a.operand("floats")), bool(scales), bool(global_scale),
                       a.optional_result("extents")};
  return [=](Stream stream) { launch(stream, problem); };
}

Launch read_decode(Arguments& a) {
  const Decode problem{read_conversion(a, read_factor(a, "w", "w"), a.result("floats"))};
  return [=](Stream stream) { launch(stream, problem); };
}

}  // namespace jax_cutlass::ffi
