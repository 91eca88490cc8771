// These are the FP4 codecs with which wgmma multiplies a float16 `x`. Nothing is rounded.
//
// NVFP4's scaled weights fit float16. MXFP4's do only within a window of 25 scales, which holds those of trained
// weights. From the first stage that has a weight outside it, a tile scales its sums instead, which is slower.
#pragma once

#include "kernels/arch/ptx.cuh"
#include "kernels/formats/fp4.cuh"
#include "kernels/formats/nibble_loop.cuh"
#include "kernels/formats/recipes.h"

namespace jax_cutlass {

template <>
struct InFloat16<Nvfp4> : Nvfp4 {};

template <>
struct InFloat16<Mxfp4> : Mxfp4 {
  // The window is 2^-17 to 2^7. Its weights reach the tensor cores `kShortfall` too small, and so lie between
  // float16's least number and 12.
  static constexpr uint32_t kLowest = 110, kHighest = kLowest + 24;
  static constexpr float kShortfall = 1 << (kHighest - 128);

  class WindowScaler {
   public:
    WindowScaler() = default;
    CUTLASS_DEVICE WindowScaler(const NibbleScales&, const void* own_scales, const void*) : WindowScaler(own_scales) {}

    // The highest scale gets float16's highest exponent. One under the window has only zeros to multiply.
    CUTLASS_DEVICE explicit WindowScaler(const void* own_scales) {
      const uint32_t bytes = __byte_perm(*static_cast<const uint16_t*>(own_scales), 0, 0x4140);
      scales_ = as_pair<Float16>((__vmaxu2(bytes, 0x00010001 * kLowest) - 0x00010001 * (kHighest - 30)) << 10);
    }

    CUTLASS_DEVICE Pair<Float16> operator()(uint32_t word, int i) const {
      return __hmul2(shrunk_e2m1<Float16>(word, i), twice(scales_, i % 2));
    }

   private:
    Pair<Float16> scales_;
  };

  template <class Element>
  using Scaler = WindowScaler;
  template <class Element>
  using PlainScaler = WindowScaler;

  // Sets one of `kUncommonBits` if any of four scales is outside the window. No byte carries unless one is.
  static CUTLASS_DEVICE uint32_t outside_window(uint32_t scales) {
    const uint32_t above_lowest = scales - 0x01010101 * kLowest;
    return above_lowest | (above_lowest + 0x01010101 * (127 - (kHighest - kLowest)));
  }

  // Tells a warpgroup whether a stage that has such a scale really leaves the window. Padding and pruned weights do
  // not: they are zeros with a tiny scale.
  template <class Layout>
  static CUTLASS_DEVICE bool leaves_window(const Layout& layout, const uint8_t* stage) {
    bool leaves = false;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int unit = 0; unit < Layout::kUnits; ++unit) {
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < Layout::kStrips; ++strip) {
        const auto [words, scales] = unit_of(layout, stage, unit, strip);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          const bool has_weights = as_word(shrunk_e2m1<BFloat16>(words.x | words.y, i)) & 0x7fff7fff;
          leaves |= (scales[i % 2] > kHighest) | ((scales[i % 2] < kLowest) & has_weights);
        }
      }
    }
    return ptx::sync_any(kFirstBarrier + threadIdx.x / sm90::kWarpgroup, sm90::kWarpgroup, leaves);
  }

  // Makes up the shortfall, and adds the `steps` that are left, of which the first is in `stage`.
  template <class Layout, class Stages>
  static CUTLASS_DEVICE void finish(const Layout& layout, Stages& stages, const uint8_t* stage, int steps,
                                    float* accumulators) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Layout::kStrips * Layout::kAccumulatorsPerStrip; ++i) accumulators[i] *= kShortfall;
    CUTLASS_PRAGMA_NO_UNROLL
    while (steps > 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int unit = 0; unit < Layout::kUnits; ++unit) {
        CUTLASS_PRAGMA_UNROLL
        for (int strip = 0; strip < Layout::kStrips; ++strip) {
          add_scaled_sums(layout, stage, unit, strip, accumulators + strip * Layout::kAccumulatorsPerStrip);
        }
      }
      stages.release(0);
      if (--steps > 0) stage = stages.wait();
      __syncwarp();
    }
  }

 private:
  static constexpr int kFirstBarrier = 4;  // The kernels use those below.

  struct Unit {
    uint2 words;
    const uint8_t* scales;
  };

  template <class Layout>
  static CUTLASS_DEVICE Unit unit_of(const Layout& layout, const uint8_t* stage, int unit, int strip) {
    return {*reinterpret_cast<const uint2*>(stage + layout.values(strip) + unit * kUnitBytes),
            stage + Layout::kScaleOffset + layout.pair(strip) + unit * kUnitChannels};
  }

  // There are registers for the unscaled sums of only so many rows at a time.
  template <class Layout>
  static CUTLASS_DEVICE void add_scaled_sums(const Layout& layout, const uint8_t* stage, int unit, int strip,
                                             float* accumulators) {
    constexpr int kSums = cute::min(Layout::kAccumulatorsPerStrip, 16);
    const auto [words, scales] = unit_of(layout, stage, unit, strip);
    const Mxfp4Group<Float16> group({}, scales, nullptr);
    sm90::UnitFragments fragments;
    sm90::to_fragments([&](uint32_t word, int i) { return group.centred(word, i); }, words, fragments);
    // Were ptxas to see that each turn overwrites the sums, it would keep several turns' at once, and spill.
    const bool adds = ptx::opaque(0);
    float sums[kSums] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < Layout::kAccumulatorsPerStrip; first += kSums) {
      sm90::pin<kSums>(sums);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint64_t rows =
            sm90::OperandDescriptor<true>::moved(layout.rows(stage, 2 * unit + half), 2 * first * sm90::kLineBytes);
        sm90::multiply_slice<Float16, 2 * kSums>(sums, adds || half > 0, fragments[half], rows);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      sm90::pin<kSums>(sums);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSums; ++i) {
        accumulators[first + i] = fmaf(sums[i], i / 2 % 2 ? group.scales.y : group.scales.x, accumulators[first + i]);
      }
    }
  }
};

}  // namespace jax_cutlass
