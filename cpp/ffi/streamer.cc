#include "kernels/streamer/streamer.h"

#include "ffi/targets.h"

namespace jax_cutlass::ffi {

void streamed_product(const Call& call) {
  const int64_t activation = call.integer("activation");  // Negative for none
  const streamer::Plan plan{.tokens = int(call.integer("tokens")),
                            .channels = int(call.integer("channels")),
                            .depth = int(call.integer("depth")),
                            .wgmma = call.flag("wgmma"),
                            .split = int(call.integer("split")),
                            .partials = call.optional("partials")};
  streamer::launch(call.stream(), plan,
                   {.x = call.tensor("x"),
                    .gather = call.optional("gather"),
                    .w = call.tensor("w"),
                    .bias = call.optional("bias"),
                    .transpose_w = call.flag("transpose_w"),
                    .quantization = call.quantization(),
                    .element = call.element(),
                    .group_sizes = call.optional("group_sizes"),
                    .group_offset = call.optional("group_offset"),
                    .row_scale = call.optional("row_scale"),
                    .alpha = call.optional("alpha"),
                    .c = call.optional("c"),
                    .beta = call.optional("beta"),
                    .scatter = call.optional("scatter"),
                    .atomic = bool(call.optional("total")),
                    .activation = activation < 0 ? std::nullopt : std::optional(Activation(activation)),
                    .gated = call.flag("gated"),
                    .w_up = call.optional("second_w"),
                    .bias_up = call.optional("second_bias"),
                    .pre = call.optional("pre"),
                    .out = call.tensor("out")});
}

}  // namespace jax_cutlass::ffi
