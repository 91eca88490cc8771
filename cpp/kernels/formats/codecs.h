// Picks the codec of a 4-bit weight. nibbles.cuh says what one is.
#pragma once

#include "kernels/formats/format.h"

namespace jax_cutlass {

struct Int4;
struct Mxfp4;
struct Nvfp4;

// Calls `function.template operator()<Codec>()`, with void for a weight of more bits.
template <class Function>
void with_codec(const Factor& w, Function function) {
  if (!is_4_bit(w.format)) return function.template operator()<void>();
  if (w.format == Format::kInt4) return function.template operator()<Int4>();
  w.group_size == kMxfp4Group ? function.template operator()<Mxfp4>() : function.template operator()<Nvfp4>();
}

}  // namespace jax_cutlass
