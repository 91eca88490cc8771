#include "kernels/product.h"

#include "ffi/targets.h"
#include "kernels/tiled/tiled.h"

namespace jax_cutlass::ffi {
namespace {

Schedule schedule_of(const Call& call) {
  return {.group_sizes = call.tensor("group_sizes"),
          .group_offset = call.optional("group_offset"),
          .counter = call.optional("counter"),
          .layout = call.integer_or("wide", 0) ? TileLayout::kWide : TileLayout::kTall,
          .unswapped = call.integer_or("unswapped", 0) != 0};
}

Factors factors_of(const Call& call) {
  return {.x = call.tensor("x"),
          .gather = call.optional("gather"),
          .w = call.tensor("w"),
          .second_w = call.optional("second_w"),
          .transpose_w = call.flag("transpose_w"),
          .quantization = call.quantization(),
          .element = call.element()};
}

// The scratch that a call brings tells which family it was planned for.
template <class Problem>
void launch(const Call& call, const Problem& problem) {
  if (!call.optional("edges")) return persistent::launch(call.stream(), problem);
  const tiled::Plan plan{.tokens = int(call.integer("tokens")),
                         .channels = int(call.integer("channels")),
                         .vector = int(call.integer("vector")),
                         .native_fp8 = call.flag("native_fp8"),
                         .on_hopper = call.flag("on_hopper"),
                         .edges = call.tensor("edges")};
  tiled::launch(call.stream(), plan, problem);
}

}  // namespace

void grouped_product(const Call& call) {
  launch(call, GroupedProduct{.schedule = schedule_of(call),
                              .factors = factors_of(call),
                              .row_scale = call.optional("row_scale"),
                              .bias = call.optional("bias"),
                              .alpha = call.optional("alpha"),
                              .c = call.optional("c"),
                              .beta = call.optional("beta"),
                              .scatter = call.optional("scatter"),
                              .written = call.optional("written"),
                              .out = call.tensor("out")});
}

void activated_product(const Call& call) {
  launch(call, ActivatedProduct{.schedule = schedule_of(call),
                                .factors = factors_of(call),
                                .bias = call.optional("bias"),
                                .second_bias = call.optional("second_bias"),
                                .activation = Activation(call.integer("activation")),
                                .gated = call.flag("gated"),
                                .out = call.tensor("out"),
                                .pre = call.optional("pre")});
}

void activation_gradient(const Call& call) {
  launch(call, ActivationGradient{.schedule = schedule_of(call),
                                  .factors = factors_of(call),
                                  .pre = call.tensor("pre"),
                                  .row_scale = call.tensor("row_scale"),
                                  .activation = Activation(call.integer("activation")),
                                  .gated = call.flag("gated"),
                                  .d_pre = call.tensor("d_pre"),
                                  .scaled_activation = call.tensor("scaled_activation"),
                                  .row_dots = call.tensor("row_dots")});
}

void weight_gradient(const Call& call) {
  launch(call, WeightGradient{.schedule = schedule_of(call),
                              .a = call.tensor("a"),
                              .b = call.tensor("b"),
                              .a_index = call.optional("a_index"),
                              .b_index = call.optional("b_index"),
                              .alpha = call.optional("alpha"),
                              .first_b_column = int(call.integer("first_b_column")),
                              .out = call.tensor("out")});
}

void multi_product(const Call& call) {
  const auto x = call.starting_with("x"), w = call.starting_with("w"), out = call.starting_with("out");
  tiled::launch(call.stream(), {x, w, out, call.flag("transpose_x"), call.flag("transpose_w")});
}

}  // namespace jax_cutlass::ffi
