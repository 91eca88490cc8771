// This is Hopper's main loop for a block codec, in the persistent kernel and the wgmma streamer. It takes the layouts
// and the stages that `NibbleLoop` does. Corrections need branches, across which ptxas moves nothing. So this loop
// reads a whole stage at once, and has one branch for each half of it.
#pragma once

#include "kernels/formats/nibble_loop.cuh"

namespace jax_cutlass::sm90 {

template <class R, NibbleLayout Layout>
class BlockLoop {
  using Codec = typename R::Codec;
  using Block = typename Codec::Block;
  static constexpr int kUnits = Layout::kUnits, kStrips = Layout::kStrips, kBlockUnits = Codec::kBlockUnits;

 public:
  CUTLASS_DEVICE explicit BlockLoop(const Layout& layout) : layout_(layout) {}

  // Adds the products of `steps` stages, at least one, to the accumulators.
  template <int kHeight, class Stages>
  CUTLASS_DEVICE void run(Stages& stages, int steps, float* accumulators) {
    const uint8_t* stage = stages.wait();
    read(stage);
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      // 1. Multiply the stage's first half while its second is decoded, and then that.
      decode<0, kUnits / 2>();
      pin_strips<Layout, kHeight>(accumulators);
      multiply<kHeight, 0, kUnits / 2>(stage, accumulators);
      decode<kUnits / 2, kUnits>();
      multiply<kHeight, kUnits / 2, kUnits>(stage, accumulators);

      // 2. Read the next stage meanwhile. After the last, this reads that again, which spares a branch.
      if (--steps > 0) stage = stages.wait();
      read(stage);

      // 3. Drain and release the stage.
      cute::warpgroup_wait<0>();
      pin_strips<Layout, kHeight>(accumulators);
      stages.release(steps > 0);
      __syncwarp();  // Without it, ptxas takes the whole kernel for divergent.
    } while (steps > 0);
  }

 private:
  template <int kBegin, int kEnd, class Function>
  static CUTLASS_DEVICE void for_units(Function function) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = kBegin * kStrips; i < kEnd * kStrips; ++i) function(i / kStrips, i % kStrips);
  }

  CUTLASS_DEVICE Block& block(int unit, int strip) { return blocks_[unit / kBlockUnits][strip]; }

  CUTLASS_DEVICE void read(const uint8_t* stage) {
    for_units<0, kUnits>([&](int unit, int strip) {
      const int pair = layout_.pair(strip) + unit / kBlockUnits * kUnitChannels;
      if (unit % kBlockUnits == 0)
        block(unit, strip) = Block(stage + Layout::kScaleOffset + pair * Codec::kPlainScaleBytes);
      words_[unit][strip] = read_unit<R::kPlanes>(stage + layout_.values(strip) + layout_.unit(unit));
    });
  }

  template <int kBegin, int kEnd>
  CUTLASS_DEVICE void decode() {
    uint32_t marks = 0;
    for_units<kBegin, kEnd>([&](int unit, int strip) {
      marks |= block(unit, strip).marks(unit % kBlockUnits);
      block(unit, strip).widen(words_[unit][strip], fragments_[unit][strip]);
    });
    if (Block::holders(marks)) {
      for_units<kBegin, kEnd>([&](int unit, int strip) __attribute__((always_inline)) {
        block(unit, strip)
            .correct(unit % kBlockUnits, [&] { return layout_.overflow(strip); }, fragments_[unit][strip]);
      });
    }
    for_units<kBegin, kEnd>([&](int unit, int strip) {
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t& word : fragments_[unit][strip]) cute::warpgroup_fence_operand(word);
    });
  }

  template <int kHeight, int kBegin, int kEnd>
  CUTLASS_DEVICE void multiply(const uint8_t* stage, float* accumulators) {
    cute::warpgroup_arrive();
    for_units<2 * kBegin, 2 * kEnd>([&](int slice, int strip) {
      const uint32_t* a = fragments_[slice / 2][strip] + slice % 2 * 4;
      multiply_slice<BFloat16, kHeight>(accumulators + strip * Layout::kAccumulatorsPerStrip, true,
                                        {a[0], a[1], a[2], a[3]}, layout_.rows(stage, slice));
    });
    cute::warpgroup_commit_batch();
  }

  const Layout& layout_;
  Block blocks_[kUnits / kBlockUnits][kStrips];
  UnitWords<R::kPlanes> words_[kUnits][kStrips];
  uint32_t fragments_[kUnits][kStrips][8];
};

}  // namespace jax_cutlass::sm90
