// Loads compressed weights for `mma.sync`, and turns them into the bfloat16 fragments that they were.
#pragma once

#include "kernels/formats/float12.cuh"
#include "kernels/mma/params.cuh"

namespace jax_cutlass::mma {

// A stage has a slot for each block of each strip: first all their values, then all their headers. A warp copies whole
// slots.
template <class Shape>
class CompressedWeights {
  static constexpr int kBlocks = Shape::kDepth / kCompressedDepth, kSlots = Shape::kChannels / kUnitChannels * kBlocks;
  static constexpr int kUnitPitch = kCompressedPlanes * kUnitBytes, kValueBytes = Float12::kBlockUnits * kUnitPitch;
  static constexpr int kHeaderBytes = 4 * kHeaderWords, kHeaderOffset = kSlots * kValueBytes;
  static constexpr int kWarps = Shape::kThreads / 32, kPasses = kSlots / kWarps, kCopyBytes = 32 * 16;
  static_assert(kSlots % kWarps == 0 && kWarps % kBlocks == 0, "each warp must copy the same block of a few strips");

 public:
  static constexpr int kStageBytes = kHeaderOffset + kSlots * kHeaderBytes;
  static_assert(kStageBytes % 128 == 0, "the tokens must start on a line");

  // Channels past the last repeat the first.
  CUTLASS_DEVICE CompressedWeights(const Params& p, const Tile& tile, int) : p_(p), group_(tile.group) {
    const int lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Channel channel(p, Shape::kChannels, tile.strip, slot_of(pass) / kBlocks * kUnitChannels);
      const int64_t strip = channel.column < p.n ? channel.column / kUnitChannels : 0;
      values_[pass] = static_cast<const char*>(channel.is_up ? p.w_up : p.w) +
                      2 * (tile.group * p.w_stride + strip * p.w_pitch) + 16 * lane;
      headers_[pass] = p.nibbles.scales[channel.is_up] + 16 * lane +
                       (tile.group * p.nibbles.group_stride + strip * p.nibbles.pitch) * Float12::kPlainScaleBytes;
    }
  }

  CUTLASS_DEVICE void load(char* stage, int step) {
    const uint32_t lane = threadIdx.x % 32, block = step * kBlocks + slot_of(0) % kBlocks;
    const uint32_t own = ptx::shared_address(stage) + 16 * lane;
    const bool exists = block * kUnitChannels < p_.nibbles.pitch;
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t to = ptx::opaque(own + slot_of(pass) * kValueBytes);
      CUTLASS_PRAGMA_UNROLL
      for (int byte = 0; byte < kValueBytes; byte += kCopyBytes) {
        const char* from = values_[pass] + uint64_t{block} * kValueBytes + byte;
        Shape::kReadsWeightsOnce ? ptx::copy_async_once(to + byte, from, exists)
                                 : ptx::copy_async(to + byte, from, exists);
      }
      if (16 * lane < kHeaderBytes) {
        ptx::copy_async(own + kHeaderOffset + slot_of(pass) * kHeaderBytes, headers_[pass] + block * kHeaderBytes,
                        exists);
      }
    }
  }

  // Gives the registers of the block that starts so far into the warp's share.
  CUTLASS_DEVICE void decode(const char* stage, int channel, int k, uint32_t* to) const {
    const int lane = threadIdx.x % 32, first = Shape::warp_channel() + channel;
    const int slot = first / kUnitChannels * kBlocks + (Shape::warp_k() + k) / kCompressedDepth;
    const Float12Block block(stage + kHeaderOffset + slot * kHeaderBytes + lane / 4 * 4);
    const auto overflow = [&] { return p_.overflow.of(first >= Shape::kChannels / 2, group_); };
    CUTLASS_PRAGMA_UNROLL
    for (int unit = 0; unit < Float12::kBlockUnits; ++unit) {
      const auto words = read_unit<kCompressedPlanes>(stage + slot * kValueBytes + unit * kUnitPitch + 8 * lane);
      block.decode(words, unit, overflow, to + 8 * unit);
    }
  }

 private:
  static CUTLASS_DEVICE int slot_of(int pass) { return threadIdx.x / 32 + pass * kWarps; }

  const Params& p_;
  const char *values_[kPasses], *headers_[kPasses];
  int group_;
};

}  // namespace jax_cutlass::mma
