// Restates each of the first version's calls as a launch of today's. They did not name their family or their formats,
// so those are inferred here, and nowhere else.

#include "ffi/v1.h"

#include <algorithm>

#include "kernels/formats/format.h"

namespace jax_cutlass::ffi::v1 {
namespace {

using namespace std::string_view_literals;

// The attributes "operands" and "results" name the buffers that are present, in order.
Arguments arguments_of(const Call& call, std::string_view operation) {
  Arguments a = arguments_from(call.attributes);
  std::string_view operands = a.text("operands"), results = a.text("results");
  for (int place = 0; place < std::ssize(call.buffers); ++place) {
    const bool is_result = place >= call.num_operands;
    call.pass(a, pop_word(is_result ? results : operands), place, is_result);
  }
  a.set("operation", operation);
  return a;
}

void run(const Call& call, Arguments a) { call.run({&a, 1}); }

// Only the tiled kernels' calls bring this scratch.
void name_large_family(Arguments& a) { a.set("family", a.optional_result("edges") ? "tiled"sv : "persistent"sv); }

void name_format(Arguments& a, const std::string& factor) {
  const DType dtype = a.operand(factor).dtype;
  const Format eight_bits = a.optional_operand(factor + "_scales") ? Format::kFp8 : Format::kPlainFp8;
  const Format format = dtype == DType::kInt32 ? Format::kInt4 : is_fp8(dtype) ? eight_bits : Format::kFloat;
  a.set(factor + "_format", kFormatNames[int(format)]);
}

void name_activation(Arguments& a) {
  constexpr std::string_view kFunctions[] = {"silu", "gelu", "relu"};
  const int function = a.integer("activation");
  require(function >= 0 && function < std::ssize(kFunctions), "the kernels lack this activation");
  a.set("function", kFunctions[function]);
  a.rename("second_w", "w_up");
  a.rename("second_w_scales", "w_up_scales");
  a.rename("second_w_zero_points", "w_up_zero_points");
  a.rename("second_bias", "bias_up");
}

Arguments product_of(const Call& call) {
  Arguments a = arguments_of(call, "product");
  const bool any_float16 = std::ranges::any_of(a.buffers(), [](const Arguments::Buffer& buffer) {
    return buffer.tensor.dtype == DType::kFloat16 && !buffer.tensor.name.ends_with("scales");
  });
  a.set("element", name_of(any_float16 ? DType::kFloat16 : DType::kBFloat16));
  name_format(a, "x");
  name_format(a, "w");
  if (a.has("group_size")) a.set("w_group_size", int64_t{a.integer("group_size")});
  a.set("atomic", int64_t{0});
  return a;
}

}  // namespace

void grouped_product(const Call& call) {
  Arguments a = product_of(call);
  name_large_family(a);
  a.rename("second_w", "w_rest");
  a.rename("second_w_scales", "w_rest_scales");
  a.set("atomic", int64_t{a.optional_operand("scatter") && !a.optional_result("written")});
  run(call, std::move(a));
}

void activated_product(const Call& call) {
  Arguments a = product_of(call);
  name_large_family(a);
  name_activation(a);
  run(call, std::move(a));
}

void activation_gradient(const Call& call) {
  Arguments a = product_of(call);
  name_large_family(a);
  name_activation(a);
  a.rename("scaled_activation", "out");
  run(call, std::move(a));
}

void streamed_product(const Call& call) {
  Arguments a = product_of(call);
  a.set("family", "streamer"sv);
  // A negative number stood for no activation.
  if (a.flag("gated") || a.integer("activation") >= 0) name_activation(a);
  a.set("atomic", int64_t{bool(a.optional_operand("total"))});
  a.rename("total", "c");
  run(call, std::move(a));
}

void weight_gradient(const Call& call) {
  Arguments a = arguments_of(call, "weight_gradient");
  name_large_family(a);
  run(call, std::move(a));
}

void multi_product(const Call& call) { run(call, arguments_of(call, "multi_product")); }
void quantize(const Call& call) { run(call, arguments_of(call, "quantize")); }
void route(const Call& call) { run(call, arguments_of(call, "route")); }
void combine(const Call& call) { run(call, arguments_of(call, "combine")); }

}  // namespace jax_cutlass::ffi::v1
