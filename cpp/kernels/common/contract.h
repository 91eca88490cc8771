// What a kernel may assume of a call's buffers. A handler refuses a call that breaks any of this before it launches.
//
//   1. Every buffer is dense and row-major, with the dtype and the shape that the operation's struct states.
//   2. No result overlaps another buffer, except that `out` may be exactly `c`. Operands may overlap each other.
//   3. Every buffer starts on a multiple of 16 bytes.
//   4. Nothing is known of what a result or scratch holds at first, or of the values in sizes and indices.
//
// XLA itself promises only that a buffer is dense: it may pass slices of larger ones. ffi/call.cc checks 2,
// ffi/aligned_copies.cc makes 3 true, and each operation checks 1 with `expect`, which passes an absent buffer.
#pragma once

#include <initializer_list>

#include "kernels/common/types.h"

namespace jax_cutlass {

constexpr int64_t kAnyLength = -1;

// `shape` counts from the last axis, and the axes that either side lacks have length 1.
void expect(const Tensor& tensor, std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape);

}  // namespace jax_cutlass
