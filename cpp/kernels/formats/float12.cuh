// Turns compressed weights back into the bfloat16 MMA fragments that they were, bit for bit. A weight is a 12-bit float
// times a power of two, unless a correction replaces it. docs/storing.md has the layout.
#pragma once

#include "kernels/formats/nibbles.cuh"

namespace jax_cutlass {

// Decodes a block of two units. A lane holds one word of its header, which has the scales of the lane's two channels,
// and half of a correction.
class Float12Block {
  static constexpr uint32_t kAll = ~0u;
  static constexpr uint32_t kPlaceLanes = 0x1111;  // These lanes hold the corrections' places, and 16 on, their values.
  static constexpr int kUnitBit = 30;  // This bit of a correction marks the first unit, and the next the second.

 public:
  Float12Block() = default;
  CUTLASS_DEVICE explicit Float12Block(const void* own_header) : header_(*static_cast<const uint32_t*>(own_header)) {}

  // Gives the eight registers of the block's first or second `unit`. The whole warp calls this, and `overflow()`
  // returns the matrix's list.
  template <class Overflow>
  CUTLASS_DEVICE void decode(const UnitWords<kCompressedPlanes>& words, int unit, Overflow overflow,
                             uint32_t* registers) const {
    widen(words, registers);
    correct(unit, overflow, registers);
  }

  // The next four are the steps of `decode`. A loop that takes them itself can share one branch among several units.
  CUTLASS_DEVICE void widen(const UnitWords<kCompressedPlanes>& words, uint32_t* registers) const {
    const auto scales = as_pair<BFloat16>(__byte_perm(header_, 0, 0x4140) << 7);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto word = [&](int plane) { return i < 4 ? words[plane].x : words[plane].y; };
      const uint32_t high = (i % 4 < 2 ? word(2) : __funnelshift_l(word(2), word(2), 4)) & 0x87878787;
      const uint32_t small = __byte_perm(word(i % 4 / 2), high, i % 2 ? 0x7362 : 0x5140);
      registers[i] = as_word(__hmul2(as_pair<BFloat16>(small), twice(scales, i % 2)));
    }
  }

  CUTLASS_DEVICE uint32_t marks(int unit) const { return header_ & mark_of(unit); }
  static CUTLASS_DEVICE uint32_t holders(uint32_t marks) { return __ballot_sync(kAll, marks) & kPlaceLanes; }

  template <class Overflow>
  CUTLASS_DEVICE void correct(int unit, Overflow overflow, uint32_t* registers) const {
    // Each lane in `left` has a place in the upper half of `places`. The lane `apart` further has its value likewise.
    uint32_t left = holders(marks(unit)), places = header_, values = header_, apart = 16, next = 0, end = 0;
    const bool overflows = __ballot_sync(kAll, header_ >> kUnitBit == 3) & 1;
    if (left == 0) return;
    if (overflows) {
      next = __byte_perm(__shfl_sync(kAll, header_, 16), __shfl_sync(kAll, header_, 20), 0x7632);
      end = next + (__shfl_sync(kAll, header_, 0) >> 16 & 0x7ff);
      left = apart = 0;
    }
    CUTLASS_PRAGMA_NO_UNROLL
    while (true) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (; left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        replace(__shfl_sync(kAll, places, lane) >> 16, __shfl_sync(kAll, values, lane + apart), registers);
      }
      if (!overflows || __all_sync(kAll, next >= end)) break;
      const OverflowList list = overflow();
      const uint32_t own = next + threadIdx.x % 32;
      places = own < min(end, list.length) ? list.corrections[own] : 0;
      values = places << 16;
      left = __ballot_sync(kAll, places & mark_of(unit));
      next += 32;
    }
  }

 private:
  static CUTLASS_DEVICE uint32_t mark_of(int unit) { return 1u << (kUnitBit + unit); }

  // A place has the half of a register in bit 0, the register in bits 1-3, and the lane in 4-8.
  static CUTLASS_DEVICE void replace(uint32_t place, uint32_t upper_value, uint32_t* registers) {
    const uint32_t selector = place & 1 ? 0x7610 : 0x3276;
    const uint32_t index = (place >> 1 & 255) ^ threadIdx.x % 32 << 3;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      // A plain `if` would become an index, and move the fragments to local memory.
      asm("{ .reg .pred p; setp.eq.u32 p, %1, %2; @p prmt.b32 %0, %0, %3, %4; }"
          : "+r"(registers[i])
          : "r"(index), "r"(i), "r"(upper_value), "r"(selector));
    }
  }

  uint32_t header_;
};

// A block's header counts as a scale of two bytes for each channel.
struct Float12 {
  static constexpr bool kUnitIsGroup = false, kNeedsBFloat16 = true;
  static constexpr int kMostScaleBytes = 2, kPlainScaleBytes = 2, kBlockUnits = kCompressedDepth / kUnitDepth;
  using Block = Float12Block;
};

}  // namespace jax_cutlass
