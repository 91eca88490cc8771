// What a kernel may assume of a call's buffers. A handler refuses a call that breaks any of this before it launches.
//
//   1. Every buffer is dense and row-major, with the dtype and the shape that the operation's struct states.
//   2. No result overlaps another buffer, except that `out` may be exactly `c`. Operands may overlap each other.
//   3. A buffer starts on a multiple of its element's size, and of up to 16 bytes where its launcher asks for that.
//   4. Nothing is known of what a result or scratch holds at first, or of the values in sizes and indices.
//
// XLA itself promises only that a buffer is dense: it may pass slices of larger ones. ffi/call.cc checks 2, and each
// operation checks 1 and 3 with the functions here. All of them pass an optional buffer that is absent.
#pragma once

#include <initializer_list>

#include "kernels/common/types.h"

namespace jax_cutlass {

constexpr int64_t kAnyLength = -1;

// `shape` counts from the last axis, and the axes that either side lacks have length 1.
void expect(const Tensor& tensor, std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape);

void expect_aligned(const Tensor& tensor, int bytes = 16);

// For a kernel that moves four elements at a time.
inline void expect_aligned_fours(const Tensor& tensor) { expect_aligned(tensor, 4 * size_of(tensor.dtype)); }

}  // namespace jax_cutlass
