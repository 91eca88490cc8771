#include "kernels/routing/routing.h"

#include "ffi/targets.h"

namespace jax_cutlass::ffi {

void route(const Call& call) {
  launch(call.stream(), Route{.expert_ids = call.tensor("expert_ids"),
                              .top_k = int(call.integer("top_k")),
                              .order = call.tensor("order"),
                              .tokens = call.tensor("tokens"),
                              .position = call.tensor("position"),
                              .group_sizes = call.tensor("group_sizes"),
                              .histograms = call.tensor("histograms")});
}

void combine(const Call& call) {
  launch(call.stream(), Combine{.rows = call.tensor("rows"),
                                .position = call.tensor("position"),
                                .segments = call.optional("segments"),
                                .gates = call.optional("gates"),
                                .c = call.optional("c"),
                                .beta = call.optional("beta"),
                                .out = call.tensor("out")});
}

}  // namespace jax_cutlass::ffi
