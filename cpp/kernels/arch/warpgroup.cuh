// Defines Hopper's warpgroups, and the layout in shared memory that TMA and wgmma agree on. persistent/tile.cuh draws
// it.
#pragma once

#include "kernels/common/element.cuh"

namespace jax_cutlass::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kWarpsPerWarpgroup = kWarpgroup / 32;

CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }

// Shows the compiler that a warp's threads agree on `value`, so that what follows from it stays in uniform registers.
CUTLASS_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Shared memory holds 128-byte lines under the 128-byte swizzle. An operand is made of panels of 64 x 64 elements.
constexpr int kLineBytes = 128;
constexpr int kPanel = 64;
constexpr int kPanelBytes = kPanel * kLineBytes;
constexpr int kSlice = 16;  // One wgmma takes so many 16-bit elements along k.

// Returns the offset of a line's 16-byte `chunk`.
CUTLASS_DEVICE int swizzled(int line, int chunk) { return line * kLineBytes + ((chunk ^ line % 8) << 4); }

}  // namespace jax_cutlass::sm90
