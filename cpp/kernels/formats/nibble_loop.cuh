// This is Hopper's main loop for 4-bit weights, which the persistent kernel and the wgmma streamer share. wgmma takes
// the weights from registers, so a warp dequantizes one batch of fragments while earlier ones are multiplied.
// Dequantizing sets the pace, so the common kind of scales has a loop of its own.
#pragma once

#include "kernels/arch/wgmma.cuh"
#include "kernels/formats/nibbles.cuh"

namespace jax_cutlass::sm90 {

using UnitFragments = uint32_t[2][4];  // A unit is two slices deep.

// `weights(word, i)` is a codec's scaler.
template <class Weights>
CUTLASS_DEVICE void to_fragments(const Weights& weights, uint2 words, UnitFragments& to) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 8; ++i) {
    to[i / 4][i % 4] = as_word(weights(i < 4 ? words.x : words.y, i));
    cute::warpgroup_fence_operand(to[i / 4][i % 4]);
  }
}

// Starts to multiply a slice of 16 channels a warp by the first `kHeight` rows that `rows` describes.
template <class Element, int kHeight>
CUTLASS_DEVICE void multiply_slice(float* accumulators, bool adds, const uint32_t (&a)[4], uint64_t rows) {
  using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<kSlice>>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  wgmma<Mma, kHeight>(accumulators, adds, a[0], a[1], a[2], a[3], rows);
}

// A layout says where a warp finds its share of a stage, in bytes from the stage's start.
template <class Layout>
concept NibbleLayout = requires(const Layout& layout, const uint8_t* stage, int strip, int slice) {
  int{Layout::kUnits};   // A stage is so many units deep.
  int{Layout::kStrips};  // A warp multiplies so many strips of 16 channels,
  int{Layout::kAccumulatorsPerStrip};
  int{Layout::kBatch};    // and dequantizes so many of them at a time.
  int{Layout::kBuffers};  // So many batches have registers.

  layout.values(strip);  // This lane's words of the strip's first unit are here,
  layout.unit(slice);    // and those of a later unit so much further.
  layout.pair(strip);    // This indexes the lane's first scales and zero points, which start at the next two offsets.
  int{Layout::kScaleOffset};
  int{Layout::kZeroOffset};
  layout.checked();  // This is the lane's share of `kCheckedBytes` of scales, which include all the warpgroup's.
  int{Layout::kCheckedBytes};
  layout.overflow(strip);     // A block codec finds further corrections here.
  layout.rows(stage, slice);  // This gives the wgmma descriptor of x.
};

template <class Layout, int kHeight>
CUTLASS_DEVICE void pin_strips(float* accumulators) {
  CUTLASS_PRAGMA_UNROLL
  for (int strip = 0; strip < Layout::kStrips; ++strip)
    pin<kHeight / 2>(accumulators + strip * Layout::kAccumulatorsPerStrip);
}

// The plain scaler of such a codec takes a window of scales, and the codec has a loop of its own for the others.
template <class Codec>
concept HasWindow = requires(uint32_t scales) { Codec::outside_window(scales); };

// Adds `steps` stages' products to the accumulators. `Stages` has `wait` and `release`, as `persistent::StageReader`
// does.
template <class R, class Element, NibbleLayout Layout, class Stages>
class NibbleLoop {
  using Codec = typename R::Codec;
  using Mma = typename R::template Mma<Element>;
  static_assert(NibbleCodec<Codec, Mma>);
  using Scaler = typename Codec::template Scaler<Mma>;
  using PlainScaler = typename Codec::template PlainScaler<Mma>;
  static constexpr int kUnits = Layout::kUnits, kStrips = Layout::kStrips, kBatch = Layout::kBatch;
  static constexpr int kBatches = kUnits * kStrips / kBatch, kBuffers = Layout::kBuffers;
  static_assert(kBuffers >= 2 && kBatches % kBuffers == 0, "each step must start on the first buffer");

 public:
  CUTLASS_DEVICE NibbleLoop(const NibbleScales& format, const Layout& layout, Stages& stages, int first_step, int steps)
      : format_(format), layout_(layout), stages_(stages), first_step_(first_step), left_(steps) {}

  // Each `with_*_height` calls the function that it is given with the tile's height as a template argument. There must
  // be at least one step.
  template <class PlainHeight, class OtherHeight>
  CUTLASS_DEVICE void run(float* accumulators, PlainHeight with_plain_height, OtherHeight with_other_height) {
    stage_ = stages_.wait();
    const auto plain = [&] { with_plain_height([&]<int kHeight>() { run_plain<kHeight>(accumulators); }); };
    if constexpr (HasWindow<Codec>) {
      // The plain loop stops at each scale outside the window, and starts again if that has only zeros.
      while (left_ > 0 && !(has_uncommon_scales() && Codec::leaves_window(layout_, stage_))) plain();
      return Codec::finish(layout_, stages_, stage_, left_, accumulators);
    } else if (is_plain()) {
      plain();
    }
    if constexpr (!std::is_same_v<Scaler, PlainScaler>) {
      if (left_ > 0) with_other_height([&]<int kHeight>() { run_any<kHeight>(accumulators); });
    }
  }

 private:
  CUTLASS_DEVICE bool is_plain() const {
    if constexpr (Codec::kUnitIsGroup) return true;
    return format_.bytes == 2 && format_.is_float16 == std::is_same_v<Element, Float16> && !format_.has_zero_points &&
           (format_.units_per_group <= 2 || format_.units_per_group % kUnits == 0);
  }

  // A warpgroup's warps must agree on a loop, so each looks at all their scales.
  CUTLASS_DEVICE bool has_uncommon_scales() const {
    if constexpr (Codec::kUncommonBits == 0) {
      return false;
    } else {
      struct alignas(Layout::kCheckedBytes / 32) Share {
        uint32_t words[Layout::kCheckedBytes / 128];
      };
      const Share own = *reinterpret_cast<const Share*>(stage_ + layout_.checked());
      uint32_t bits = 0;
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t word : own.words) {
        if constexpr (HasWindow<Codec>) word = Codec::outside_window(word);
        bits |= word;
      }
      return __any_sync(kAllLanes, bits & Codec::kUncommonBits);
    }
  }

  template <int kHeight>
  CUTLASS_DEVICE void run_plain(float* accumulators) {
    const int shift = Codec::kUnitIsGroup ? 0 : format_.units_per_group <= 2 ? format_.units_per_group - 1 : kUnits;
    const auto fetch = [&](int unit, int strip) {
      const int pair = layout_.pair(strip) + (unit >> shift) * kUnitChannels;
      return PlainScaler(stage_ + Layout::kScaleOffset + pair * Codec::kPlainScaleBytes);
    };
    const auto as_fetched = [](int, int, const PlainScaler& scaler) { return scaler; };
    pipeline<kHeight>(accumulators, fetch, as_fetched, [&] { return has_uncommon_scales(); });
  }

  template <int kHeight>
  CUTLASS_DEVICE void run_any(float* accumulators) {
    // So many units of the current group come before the next unit.
    uint32_t in_group = uint32_t(first_step_ * kUnits) % format_.units_per_group;
    Scaler scalers[kStrips];
    int slot = 0;  // This indexes the stage's groups.
    const auto decode = [&](int unit, int strip, int) {
      const bool starts_group = Codec::kUnitIsGroup || in_group == 0;
      if (strip == 0) slot = unit == 0 ? 0 : slot + starts_group;
      if (unit == 0 || starts_group) {
        const int pair = layout_.pair(strip) + slot * kUnitChannels;
        scalers[strip] =
            Scaler(format_, stage_ + Layout::kScaleOffset + pair * format_.bytes, stage_ + Layout::kZeroOffset + pair);
      }
      if (strip == kStrips - 1) in_group = in_group + 1 == format_.units_per_group ? 0 : in_group + 1;
      return scalers[strip];
    };
    pipeline<kHeight>(accumulators, [](int, int) { return 0; }, decode, [] { return false; });
  }

  // `fetch(unit, strip)` runs a batch ahead, and `scaler(unit, strip, fetched)` when the unit is dequantized.
  // The loop ends early at a stage for which `stops()`.
  template <int kHeight, class Fetch, class MakeScaler, class Stops>
  CUTLASS_DEVICE void pipeline(float* accumulators, Fetch fetch, MakeScaler scaler, Stops stops) {
    struct Packed {
      uint2 words[kBatch];
      decltype(fetch(0, 0)) scales[kBatch];
    };
    const auto read = [&](int batch) {
      Packed packed;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int unit = unit_of(batch), strip = strip_of(batch) + i;
        packed.words[i] = *reinterpret_cast<const uint2*>(stage_ + layout_.values(strip) + layout_.unit(unit));
        packed.scales[i] = fetch(unit, strip);
      }
      return packed;
    };

    UnitFragments fragments[kBuffers][kBatch];
    Packed packed = read(0);
    const auto dequantize = [&](int batch) {
      const Packed own = packed;
      if (batch + 1 < kBatches) packed = read(batch + 1);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        to_fragments(scaler(unit_of(batch), strip_of(batch) + i, own.scales[i]), own.words[i],
                     fragments[batch % kBuffers][i]);
      }
    };
    const auto multiply = [&](int batch) {
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kBatch; ++i) {
        multiply_slice<Mma, kHeight>(accumulators + (strip_of(batch) + i % kBatch) * Layout::kAccumulatorsPerStrip,
                                     true, fragments[batch % kBuffers][i % kBatch][i / kBatch],
                                     layout_.rows(stage_, 2 * unit_of(batch) + i / kBatch));
      }
      cute::warpgroup_commit_batch();
    };

    // 1. Dequantize the first batch.
    if (!HasWindow<Codec> && stops()) return;
    dequantize(0);
    bool goes_on;
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      pin_strips<Layout, kHeight>(accumulators);
      CUTLASS_PRAGMA_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        // 2. Start this batch's wgmmas. After the stage's last batch, wait for the next stage.
        multiply(batch);
        if (batch + 1 == kBatches) {
          if (--left_ > 0) stage_ = stages_.wait();
          packed = read(0);
          goes_on = !stops() & (left_ > 0);
        }

        // 3. Dequantize the next batch, once the wgmmas that read its buffer have ended.
        if (batch + 1 >= kBuffers) cute::warpgroup_wait<kBuffers - 1>();
        dequantize((batch + 1) % kBatches);
      }
      // 4. Drain and release the stage. Were a wgmma in flight from one pass to the next, ptxas would keep its
      // fragments live throughout the kernel.
      cute::warpgroup_wait<0>();
      pin_strips<Layout, kHeight>(accumulators);
      stages_.release(left_ > 0);
      __syncwarp();  // Without it, ptxas takes the whole kernel for divergent.
    } while (goes_on);
  }

  static CUTLASS_DEVICE int unit_of(int batch) { return batch * kBatch / kStrips; }
  static CUTLASS_DEVICE int strip_of(int batch) { return batch * kBatch % kStrips; }

  const NibbleScales& format_;
  const Layout& layout_;
  Stages& stages_;
  const uint8_t* stage_;
  int first_step_, left_;
};

}  // namespace jax_cutlass::sm90
