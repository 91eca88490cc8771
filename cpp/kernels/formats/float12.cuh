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
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) registers[i] = as_word(uncorrected(words, i));
    correct(unit, overflow, registers);
  }

 private:
  CUTLASS_DEVICE Pair<BFloat16> uncorrected(const UnitWords<kCompressedPlanes>& words, int i) const {
    const auto word = [&](int plane) { return i < 4 ? words[plane].x : words[plane].y; };
    const uint32_t high = (i % 4 < 2 ? word(2) : __funnelshift_l(word(2), word(2), 4)) & 0x87878787;
    const uint32_t small = __byte_perm(word(i % 4 / 2), high, i % 2 ? 0x7362 : 0x5140);
    const auto scales = as_pair<BFloat16>(__byte_perm(header_, 0, 0x4140) << 7);
    return __hmul2(as_pair<BFloat16>(small), twice(scales, i % 2));
  }

  template <class Overflow>
  CUTLASS_DEVICE void correct(int unit, Overflow overflow, uint32_t* registers) const {
    const uint32_t mark = 1u << (kUnitBit + unit);
    uint32_t holders = __ballot_sync(kAll, header_ & mark) & kPlaceLanes;
    if (__builtin_expect(holders == 0, 1)) return;

    // With both marks, the header says instead how many corrections the list has for the block, and where.
    uint32_t own = __byte_perm(header_, __shfl_down_sync(kAll, header_, 16), 0x3276);
    const uint32_t first = __shfl_sync(kAll, own, 0);
    uint32_t next = __byte_perm(first, __shfl_sync(kAll, own, 4), 0x5410), end = 0;
    if (first >> kUnitBit == 3) end = next + (first >> 16 & 0x7ff), holders = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    while (true) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (; holders; holders &= holders - 1) replace(__shfl_sync(kAll, own, __ffs(holders) - 1), registers);
      if (__all_sync(kAll, next >= end)) break;
      const OverflowList list = overflow();
      const uint32_t place = next + threadIdx.x % 32;
      own = place < min(end, list.length) ? __ldg(list.corrections + place) : 0;
      holders = __ballot_sync(kAll, own & mark);
      next += 32;
    }
  }

  // A correction has the value in bits 0-15, the half of a register in 16, the register in 17-19 and the lane in 20-24.
  static CUTLASS_DEVICE void replace(uint32_t correction, uint32_t* registers) {
    const uint32_t selector = correction & 0x10000 ? 0x5410 : 0x3254;
    const uint32_t index = (correction >> 17 & 255) ^ threadIdx.x % 32 << 3;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      // A plain `if` would become an index, and move the fragments to local memory.
      asm("{ .reg .pred p; setp.eq.u32 p, %1, %2; @p prmt.b32 %0, %0, %3, %4; }"
          : "+r"(registers[i])
          : "r"(index), "r"(i), "r"(correction), "r"(selector));
    }
  }

  uint32_t header_;
};

// A block's header counts as a scale of two bytes for each channel.
struct Float12 {
  static constexpr bool kUnitIsGroup = false, kNeedsBFloat16 = true;
  static constexpr int kMostScaleBytes = 2, kPlainScaleBytes = 2, kBlockUnits = kCompressedDepth / kUnitDepth;
  static constexpr uint32_t kUncommonBits = 0;
  template <class Element>
  using Scaler = Float12Block;
  template <class Element>
  using PlainScaler = Float12Block;
};

}  // namespace jax_cutlass
