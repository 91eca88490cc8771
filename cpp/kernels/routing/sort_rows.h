// Sorts a scatter's work rows by their targets, for `Combine` to add them in a fixed order.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass {

// The sort is stable. A target that is out of range counts as `len(segments) - 1`, and so comes last.
struct SortRows {
  Tensor targets;
  Tensor keys, order;  // These get the target and the work row in each place.
  Tensor segments;     // This gets the first place of each key.
  // These two are scratch: `[2, work rows]`, and `[blocks, bins]`, which says how the work is divided.
  Tensor spare, histograms;
};

// If the sort overlaps the launch ahead, that one must not write the targets. With `stream.next_overlaps`, the next
// launch may start as soon as that one has ended, and its wait is for the whole sort.
void launch(Stream stream, const SortRows& problem);

}  // namespace jax_cutlass
