#include "kernels/quantize/quantize.h"

#include "ffi/targets.h"

namespace jax_cutlass::ffi {

void quantize(const Call& call) {
  launch(call.stream(), Quantize{.a = call.tensor("a"),
                                 .block_rows = int(call.integer("block_rows")),
                                 .values = call.optional("values"),
                                 .scales = call.optional("scales"),
                                 .transposed_values = call.optional("transposed_values"),
                                 .transposed_scales = call.optional("transposed_scales")});
}

}  // namespace jax_cutlass::ffi
