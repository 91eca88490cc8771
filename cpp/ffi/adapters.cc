// Reads the adapters' launches.

#include "kernels/adapters/adapters.h"

#include "ffi/operations.h"

namespace jax_cutlass::ffi {
namespace {

adapters::Sorting read_sorting(Arguments& a) { return {.edges = a.operand("edges"), .choices = a.integer("choices")}; }

adapters::FactorGradients::Part read_part(Arguments& a, const std::string& name) {
  const Tensor out = a.optional_result(name);
  if (!out) return {};
  return {.wide = a.operand(name + "_wide"),
          .gather = a.optional_operand(name + "_gather"),
          .narrow = a.operand(name + "_narrow"),
          .out = out};
}

}  // namespace

Launch read_narrow_product(Arguments& a) {
  return launch_of(adapters::NarrowProduct{.sorting = read_sorting(a),
                                           .wide = a.operand("wide"),
                                           .gather = a.optional_operand("gather"),
                                           .factor = a.operand("factor"),
                                           .rank_first = a.flag("rank_first"),
                                           .out = a.result("out")});
}

Launch read_factor_gradients(Arguments& a) {
  return launch_of(adapters::FactorGradients{
      .sorting = read_sorting(a), .a = read_part(a, "a"), .b = read_part(a, "b"), .splits = a.integer("splits")});
}

Launch read_adapt_rows(Arguments& a) {
  return launch_of(adapters::AdaptRows{.x = a.operand("input"),
                                       .gather = a.optional_operand("gather"),
                                       .order = a.operand("order"),
                                       .ids = a.operand("ids"),
                                       .experts = a.integer("experts"),
                                       .choices = a.integer("choices"),
                                       .a = a.optional_operand("first"),
                                       .b = a.optional_operand("second"),
                                       .a_up = a.optional_operand("first_up"),
                                       .b_up = a.optional_operand("second_up"),
                                       .is_pair = a.flag("is_pair"),
                                       .activation = read_activation(a),
                                       .rows = a.operand("rows"),
                                       .out = a.result("out")});
}

}  // namespace jax_cutlass::ffi
