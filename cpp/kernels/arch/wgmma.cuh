// Wraps wgmma, Hopper's asynchronous MMA.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include <utility>

#include "kernels/arch/warpgroup.cuh"

namespace jax_cutlass::sm90 {

// Makes the wgmma descriptor of an operand in a stage. Its lines run along k if `kKMajor`, else each line is one k.
template <bool kKMajor>
struct OperandDescriptor {
  static constexpr auto kMajor = kKMajor ? cute::SM90::GMMA::Major::K : cute::SM90::GMMA::Major::MN;

  static CUTLASS_DEVICE uint64_t at(uint32_t address, int slice) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
    descriptor.bitfield.leading_byte_offset_ = kKMajor ? 1 : kPanelBytes / 16;
    // A block's shared addresses carry its rank in the cluster in their high bits.
    descriptor.reg32_[0] += address % (1 << 18) / 16 + slice * kSlice * (kKMajor ? 2 : kLineBytes) / 16;
    return descriptor;
  }

  static CUTLASS_DEVICE uint64_t moved(uint64_t from, int bytes) {
    cute::GmmaDescriptor descriptor(from);
    descriptor.reg32_[0] += bytes / 16;
    return descriptor;
  }
};

// Keeps the compiler from moving other uses of the accumulators to where a wgmma is in flight.
template <int kCount>
CUTLASS_DEVICE void pin(float* accumulators) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(accumulators[i]);
}

// Starts to multiply `operands` into `accumulators`, or over them unless it `adds`.
template <class Mma, int kHeight, class... Operands>
CUTLASS_DEVICE void wgmma(float* accumulators, bool adds, Operands... operands) {
  static_assert(std::extent_v<typename Mma::CRegisters> == kHeight / 2, "CUTLASS has no wgmma of this height");
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Mma::fma(operands..., accumulators[kIndex]..., cute::SM90::GMMA::ScaleOut(adds));
  }(std::make_integer_sequence<int, kHeight / 2>{});
}

}  // namespace jax_cutlass::sm90
