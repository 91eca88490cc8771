#include "ffi/operations.h"

#include "kernels/quantize/dequantize.h"
#include "kernels/quantize/quantize.h"
#include "kernels/routing/routing.h"
#include "kernels/tiled/tiled.h"

namespace jax_cutlass::ffi {
namespace {

Launch read_multi_product(Arguments& a) {
  return launch_of(tiled::MultiProduct{.x = a.numbered("x", /*is_written=*/false),
                                       .w = a.numbered("w", /*is_written=*/false),
                                       .out = a.numbered("out", /*is_written=*/true),
                                       .transpose_x = a.flag("transpose_x"),
                                       .transpose_w = a.flag("transpose_w")});
}

Launch read_quantize(Arguments& a) {
  return launch_of(Quantize{.a = a.operand("a"),
                            .block_rows = a.integer("block_rows"),
                            .values = a.optional_result("values"),
                            .scales = a.optional_result("scales"),
                            .transposed_values = a.optional_result("transposed_values"),
                            .transposed_scales = a.optional_result("transposed_scales"),
                            .concurrent = a.integer_or("runs_beside", 0) != 0,
                            .releases_at_once = a.integer_or("releases_at_once", 0) != 0});
}

Launch read_quantize_rows(Arguments& a) {
  return launch_of(QuantizeRows{.a = a.operand("a"), .values = a.result("values"), .scales = a.result("scales")});
}

Launch read_round_rows(Arguments& a) {
  return launch_of(RoundRows{.a = a.operand("a"),
                             .values = a.result("values"),
                             .scales = a.optional_result("scales"),
                             .gather = a.optional_operand("gather"),
                             .scatter = a.optional_operand("scatter"),
                             .concurrent = a.integer_or("runs_beside", 0) != 0,
                             .releases_at_once = a.integer_or("releases_at_once", 0) != 0});
}

Launch read_dequantize(Arguments& a) {
  return launch_of(Dequantize{.w = read_factor(a, "w", "w"), .out = a.result("out")});
}

ChoiceRule read_rule(Arguments& a) {
  return {.bias = a.optional_operand("bias"),
          .score = a.flag("is_softmax")                  ? Score::kSoftmax
                   : a.integer_or("is_sqrt_softplus", 0) ? Score::kSqrtSoftplus
                                                         : Score::kSigmoid,
          .normalize = a.flag("normalize"),
          .groups_rank_by_best = a.integer_or("groups_rank_by_best", 0) != 0,
          .num_groups = a.integer("num_groups"),
          .top_groups = a.integer("top_groups"),
          .scale = a.real("scale")};
}

Launch read_choose_experts(Arguments& a) {
  return launch_of(ChooseExperts{.logits = a.operand("logits"),
                                 .given_ids = a.optional_operand("given_ids"),
                                 .rule = read_rule(a),
                                 .gates = a.result("gates"),
                                 .ids = a.result("ids")});
}

Launch read_norm_and_router(Arguments& a) {
  return launch_of(NormAndRouter{.x = a.operand("x"),
                                 .weight = a.operand("weight"),
                                 .norm = a.optional_operand("norm"),
                                 .logit_bias = a.optional_operand("logit_bias"),
                                 .shared_gate = a.optional_operand("shared_gate"),
                                 .epsilon = a.real("epsilon"),
                                 .normalized = a.optional_result("normalized"),
                                 .values = a.optional_result("values"),
                                 .scales = a.optional_result("scales"),
                                 .logit_parts = a.result("logit_parts"),
                                 .prefetched = a.numbered("prefetched", /*is_written=*/false)});
}

Launch read_choose_and_sort(Arguments& a) {
  return launch_of(ChooseAndSort{.logit_parts = a.operand("logit_parts"),
                                 .rule = read_rule(a),
                                 .gates = a.result("gates"),
                                 .ids = a.result("ids"),
                                 .shared_gates = a.optional_result("shared_gates"),
                                 .tokens = a.optional_result("tokens"),
                                 .position = a.optional_result("position"),
                                 .group_sizes = a.optional_result("group_sizes")});
}

Launch read_route(Arguments& a) {
  return launch_of(Route{.expert_ids = a.operand("expert_ids"),
                         .top_k = a.integer("top_k"),
                         .order = a.result("order"),
                         .tokens = a.result("tokens"),
                         .position = a.result("position"),
                         .group_sizes = a.result("group_sizes"),
                         .histograms = a.result("histograms")});
}

Launch read_combine(Arguments& a) {
  return launch_of(Combine{.rows = a.operand("rows"),
                           .position = a.operand("position"),
                           .segments = a.optional_operand("segments"),
                           .gates = a.optional_operand("gates"),
                           .c = a.optional_operand("c"),
                           .beta = a.optional_operand("beta"),
                           .residual = a.optional_operand("residual"),
                           .shared = a.optional_operand("shared"),
                           .shared_gates = a.optional_operand("shared_gates"),
                           .keys = a.optional_operand("keys"),
                           .partials = a.optional_result("partials"),
                           .unsorted_experts = a.integer_or("unsorted_experts", 0),
                           .out = a.result("out"),
                           .rows_end_with_shared = a.integer_or("rows_end_with_shared", 0) != 0});
}

Launch read_column_sums(Arguments& a) {
  return launch_of(ColumnSums{.rows = a.operand("rows"),
                              .group_sizes = a.operand("group_sizes"),
                              .group_offset = a.optional_operand("group_offset"),
                              .index = a.optional_operand("index"),
                              .weights = a.optional_operand("weights"),
                              .alpha = a.optional_operand("alpha"),
                              .out = a.result("out")});
}

constexpr std::pair<std::string_view, Launch (*)(Arguments&)> kReaders[] = {
    {"product", read_product},
    {"weight_gradient", read_weight_gradient},
    {"narrow_product", read_narrow_product},
    {"factor_gradients", read_factor_gradients},
    {"adapt_rows", read_adapt_rows},
    {"multi_product", read_multi_product},
    {"quantize", read_quantize},
    {"choose_experts", read_choose_experts},
    {"route", read_route},
    {"combine", read_combine},
    {"quantize_rows", read_quantize_rows},
    {"round_rows", read_round_rows},
    {"dequantize", read_dequantize},
    {"column_sums", read_column_sums},
    {"norm_and_router", read_norm_and_router},
    {"choose_and_sort", read_choose_and_sort},
    {"encode", read_encode},
    {"decode", read_decode},
    {"sort_rows", [](Arguments& a) { return launch_of(read_sort(a)); }},
};

}  // namespace

SortRows read_sort(Arguments& a) {
  return {.targets = a.operand("targets"),
          .keys = a.result("keys"),
          .order = a.result("order"),
          .segments = a.result("segments"),
          .spare = a.result("spare"),
          .histograms = a.result("histograms")};
}

Launch read_launch(Arguments& arguments) {
  const std::string_view operation = arguments.text("operation");
  for (const auto& [name, read] : kReaders) {
    if (name == operation) return read(arguments);
  }
  Arguments::refuse_unknown("operation", operation);
}

}  // namespace jax_cutlass::ffi
