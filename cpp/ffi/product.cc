// Reads a product or a weight gradient, and the plan of the family that runs it.

#include "ffi/operations.h"
#include "kernels/persistent/persistent.h"
#include "kernels/streamer/streamer.h"
#include "kernels/tiled/shallow.h"
#include "kernels/tiled/tiled.h"

namespace jax_cutlass::ffi {
namespace {

persistent::Plan read_persistent_plan(Arguments& a) {
  return {.layout = a.flag("wide") ? persistent::TileLayout::kWide : persistent::TileLayout::kTall,
          .unswapped = a.flag("unswapped"),
          .lead = a.integer_or("lead", 0),
          .reserved_clusters = a.integer_or("spare", 0),
          .early_release = a.integer_or("eager", 0) != 0,
          .counter = a.optional_result("counter"),
          .written = a.optional_result("written"),
          .left_columns = a.integer_or("left_columns", 0)};
}

tiled::Plan read_tiled_plan(Arguments& a) {
  return {.tokens = a.integer("tokens"),
          .channels = a.integer("channels"),
          .vector = a.integer("vector"),
          .native_fp8 = a.flag("native_fp8"),
          .on_hopper = a.flag("on_hopper"),
          .edges = a.result("edges"),
          .written = a.optional_result("written")};
}

streamer::Plan read_streamer_plan(Arguments& a) {
  return {.tokens = a.integer("tokens"),
          .channels = a.integer("channels"),
          .depth = a.integer("depth"),
          .wgmma = a.flag("wgmma"),
          .split = a.integer("split"),
          .partials = a.optional_result("partials"),
          .row_groups = a.optional_operand("row_groups"),
          .shared_w = read_factor(a, "shared_w", "w"),
          .shared_w_up = read_factor(a, "shared_w_up", "w"),
          .shared_rows = a.integer_or("shared_rows", 0)};
}

// The streamer makes a dense product's last columns, on the multiprocessors that the persistent kernel leaves idle.
Launch on_two_families(Arguments& a, const Product& product) {
  const persistent::Plan large = read_persistent_plan(a);
  streamer::Plan small = read_streamer_plan(a);
  small.first_column = product.columns() - large.left_columns;
  require(product.group_sizes.size() == 1 && product.num_groups() == 1 && !(product.update_rows || product.activation),
          "only a plain dense product can leave columns");
  Product dense = product;
  dense.group_sizes = {};
  return [=](Stream stream) {
    Stream first = stream, second = stream;
    first.next_overlaps = true, second.overlap = Overlap::kSetup;
    launch(first, large, product);
    launch(second, small, dense);
  };
}

template <class Problem>
Launch on_its_family(Arguments& a, const Problem& problem) {
  problem.check();
  auto with = [&](auto plan) -> Launch { return [=](Stream stream) { launch(stream, plan, problem); }; };
  const std::string_view family = a.text("family");
  if constexpr (std::is_same_v<Problem, Product>) {
    if (family == "persistent" && a.has("left_columns")) return on_two_families(a, problem);
  }
  if (family == "persistent") return with(read_persistent_plan(a));
  if constexpr (std::is_same_v<Problem, Product>) {
    require(!problem.scales, "this family rounds no result to FP8");
    require(!problem.update_rows, "this family takes no update");
  }
  require(bool(problem.out), "this family needs out");
  if (family == "tiled") return with(read_tiled_plan(a));
  if constexpr (std::is_same_v<Problem, Product>) {
    if (family == "streamer") return with(read_streamer_plan(a));
    if (family == "shallow") return with(shallow::Plan{.edges = a.result("edges"), .sort = read_sort(a)});
  }
  Arguments::refuse_unknown("family", family);
}

}  // namespace

std::optional<Activation> read_activation(Arguments& a) {
  if (!a.has("function")) return std::nullopt;
  Activation activation{.function = a.text("function"), .gated = a.flag("gated"), .parameters = {}};
  for (int i = 0; i < Activation::kMaxParameters; ++i) {
    if (const std::string name = "parameter" + std::to_string(i); a.has(name)) activation.parameters[i] = a.real(name);
  }
  return activation;
}

Factor read_factor(Arguments& a, const std::string& name, const std::string& role) {
  const Format format = a.choice<Format>(role + "_format", kFormatNames);
  return {.format = format,
          .values = name == role ? a.operand(name) : a.optional_operand(name),
          .scales = a.optional_operand(name + "_scales"),
          .zero_points = a.optional_operand(name + (format == Format::kCompressed ? "_overflow" : "_zero_points")),
          .block_rows = a.integer_or(role + "_block_rows", kFp8Block),
          .group_size = a.integer_or(role + "_group_size", 0),
          .channel_scales = a.optional_operand(name + "_channel_scales")};
}

Launch read_product(Arguments& a) {
  // A shared expert's rows follow those that the gather lists.
  Tensor out = a.optional_result("out");
  if (a.optional_operand("gather")) out.dims[0] -= a.integer_or("shared_rows", 0);
  const Tensor d_pre = a.optional_result("d_pre");
  return on_its_family(a, Product{.element = a.choice<DType>("element", kDTypeNames),
                                  .x = read_factor(a, "x", "x"),
                                  .w = read_factor(a, "w", "w"),
                                  .w_rest = read_factor(a, "w_rest", "w"),
                                  .transpose_w = a.flag("transpose_w"),
                                  .group_sizes = a.optional_operand("group_sizes"),
                                  .group_offset = a.optional_operand("group_offset"),
                                  .gather = a.optional_operand("gather"),
                                  .row_scale = a.optional_operand("row_scale"),
                                  .bias = a.optional_operand("bias"),
                                  .alpha = a.optional_operand("alpha"),
                                  .beta = a.optional_operand("beta"),
                                  .c = a.optional_operand("c"),
                                  .scatter = a.optional_operand("scatter"),
                                  .atomic = a.flag("atomic"),
                                  .activation = read_activation(a),
                                  .w_up = read_factor(a, "w_up", "w"),
                                  .bias_up = a.optional_operand("bias_up"),
                                  .pre = d_pre ? a.operand("pre") : a.optional_result("pre"),
                                  .d_pre = d_pre,
                                  .row_dots = a.optional_result("row_dots"),
                                  .out = out,
                                  .scales = a.optional_result("scales"),
                                  .quantized_d_pre = a.optional_result("rounded_d_pre"),
                                  .skips_tail = a.has("skips_tail") && a.flag("skips_tail"),
                                  .update_rows = a.optional_operand("update_rows"),
                                  .update_factor = a.optional_operand("update_factor"),
                                  .scales_weights = a.integer_or("scales_weights", 0) != 0});
}

Launch read_weight_gradient(Arguments& a) {
  return on_its_family(a, WeightGradient{.a = a.operand("a"),
                                         .b = a.operand("b"),
                                         .group_sizes = a.operand("group_sizes"),
                                         .group_offset = a.optional_operand("group_offset"),
                                         .a_index = a.optional_operand("a_index"),
                                         .b_index = a.optional_operand("b_index"),
                                         .alpha = a.optional_operand("alpha"),
                                         .first_a_column = a.integer_or("first_a_column", 0),
                                         .first_b_column = a.integer("first_b_column"),
                                         .out = a.result("out"),
                                         .c = a.optional_operand("c"),
                                         .beta = a.optional_operand("beta")});
}

}  // namespace jax_cutlass::ffi
