// This is Hopper's W4A8 main loop, which the persistent kernel and the wgmma streamer share. A warp decodes half a
// stage of weights to FP8 while wgmma multiplies the other half. The sums stay in the tensor cores to the end of k.
//
// A channel's sums are in units of 2^window. Each starts with a window that suits trained weights, and a warp moves it,
// and rescales the sums, at a stage whose scales it does not hold. If no window holds one stage's scales, or a sum
// would leave float32's range, the sum becomes NaN, and is repaired at the end. Windows are powers of two, so they
// change no bit of a result.
#pragma once

#include "kernels/arch/ptx.cuh"
#include "kernels/arch/wgmma.cuh"
#include "kernels/formats/w4a8_repair.cuh"

namespace jax_cutlass::sm90 {

// A warp multiplies its strips of one group's weights by some work rows, over `steps` stages, at least one.
struct W4A8Tile {
  int group, first_row, rows, first_step, steps;
};

// `Layout` and `Stages` are as for `NibbleLoop`. A tile multiplies the fewest `kHeights`ths of its height that it can.
template <class Codec, class Element, class Layout, class Stages, int kHeights, bool kTakesLongGroups>
class W4A8Loop {
  using Decoder = Fp8Decoder<Codec>;
  static constexpr int kStrips = Layout::kStrips, kPerStrip = Layout::kAccumulatorsPerStrip;
  static constexpr int kBatchUnits = 2 / kStrips, kBatches = kStageUnits / kBatchUnits;  // Two batches have registers.
  static constexpr int kOwnRows = ceil_div(2 * kPerStrip, 32);      // A lane fetches the scales of so many rows.
  static constexpr bool kKeepsScales = kOwnRows <= 4;               // More would need too many registers.
  static constexpr int kLeastWindow = -120, kGreatestWindow = 114;  // No window holds infinity or NaN.
  static_assert(Layout::kUnits == kStageUnits);

 public:
  CUTLASS_DEVICE W4A8Loop(const W4A8Factors& factors, const NibbleScales& format, const Layout& layout, Stages& stages,
                          const W4A8Tile& tile)
      : factors_(factors), format_(format), layout_(layout), stages_(stages), tile_(tile) {}

  // Turns accumulators of 0 into the tile's product. `place_of(warp, strip)` gives a `StripPlace`.
  // `at_step(step)` is called while each step is in flight.
  template <class PlaceOf>
  CUTLASS_DEVICE void run(float* accumulators, PlaceOf place_of, auto at_step) {
    // 1. Fetch the rows' scales. Once a stage has come, the kernel that wrote them has ended.
    float row_scales[kOwnRows];
    if constexpr (kKeepsScales) {
      fetch_scales(row_scales, [&] { stage_ = stages_.wait(); });
    } else {
      stage_ = stages_.wait();
      ptx::prefetch(factors_.x_scales + source(own_thread() % 32 * kOwnRows + kOwnRows - 1));
      ptx::prefetch(factors_.x_scales + source(0));
    }

    // 2. Multiply, and move the windows at each stage that stops that.
    const Windows usual = Windows::of(Decoder::kUsualWindow, Decoder::kUsualWindow);
    for (Windows& windows : windows_) windows = usual;
    CUTLASS_PRAGMA_NO_UNROLL
    for (bool has_stopped = false; step_ < tile_.steps; has_stopped = true) {
      if (has_stopped) move_windows(accumulators);
      with_own_decoder(accumulators, /*checks_first=*/!has_stopped, at_step);
    }

    // 3. Apply the windows and the rows' scales, and repair what was lost.
    if constexpr (!kKeepsScales) fetch_scales(row_scales, [] {});
    if (__any_sync(kAllLanes, windows_[0].bits != usual.bits || windows_[kStrips - 1].bits != usual.bits)) {
      scale<true>(accumulators, row_scales);
      repair(accumulators, place_of);
    } else {
      scale<false>(accumulators, row_scales);
    }
  }

 private:
  // The compiler would keep all that follows from `threadIdx` in registers from one tile to the next.
  static CUTLASS_DEVICE int own_thread() { return ptx::opaque(threadIdx.x); }

  CUTLASS_DEVICE int source(int row) const { return factors_.source(tile_.first_row + min(row, tile_.rows - 1)); }

  // `meanwhile` runs while the rows' indices load.
  CUTLASS_DEVICE void fetch_scales(float (&row_scales)[kOwnRows], auto meanwhile) const {
    const int own_lane = own_thread() % 32;
    int rows[kOwnRows];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOwnRows; ++i) rows[i] = source(32 * i + own_lane);
    meanwhile();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOwnRows; ++i) row_scales[i] = factors_.x_scales[rows[i]];
  }

  CUTLASS_DEVICE uint2 words(int strip, int unit) const {
    return *reinterpret_cast<const uint2*>(stage_ + layout_.values(strip) + unit * kUnitBytes);
  }

  CUTLASS_DEVICE StripScales scales(int strip) const {
    const int pair = layout_.pair(strip), bytes = Codec::kUnitIsGroup ? Codec::kPlainScaleBytes : format_.bytes;
    return {format_, stage_ + Layout::kScaleOffset + pair * bytes, stage_ + Layout::kZeroOffset + pair,
            (tile_.first_step + step_) * kStageUnits, in_quad_};
  }

  // INT4's rarer kinds of scales get fewer heights, as does float16.
  CUTLASS_DEVICE void with_own_decoder(float* accumulators, bool checks_first, auto at_step) {
    constexpr bool kIsBFloat16 = std::is_same_v<Element, BFloat16>;
    constexpr int kMany = kIsBFloat16 ? kHeights : kHeights / 2, kFew = ceil_div(kMany, 2);
    if constexpr (!std::is_same_v<Codec, Int4>) {
      at_own_height<Decoder, kHeights>(accumulators, checks_first, at_step);
    } else {
      if constexpr (kTakesLongGroups) {
        if (has_long_groups(format_)) {
          if (format_.has_zero_points)
            return at_own_height<LongGroupDecoder<true>, kFew>(accumulators, checks_first, at_step);
          return at_own_height<LongGroupDecoder<false>, kMany>(accumulators, checks_first, at_step);
        }
      }
      if constexpr (kIsBFloat16) {
        if (format_.bytes == 2 && !format_.is_float16 && !format_.has_zero_points && format_.units_per_group <= 2)
          return at_own_height<ShortGroupDecoder<true>, cute::min(kMany, 4)>(accumulators, checks_first, at_step);
      }
      at_own_height<ShortGroupDecoder<false>, ceil_div(kHeights, 4)>(accumulators, checks_first, at_step);
    }
  }

  // Decoding takes as long at any height, so the lowest of many is not worth its code.
  template <class Own, int kParts, int kTaken = kParts>
  CUTLASS_DEVICE void at_own_height(float* accumulators, bool checks_first, auto at_step) {
    constexpr int kPart = 2 * kPerStrip / kParts;
    if constexpr (kTaken > 1 + kParts / 8) {
      if (tile_.rows <= (kTaken - 1) * kPart)
        return at_own_height<Own, kParts, kTaken - 1>(accumulators, checks_first, at_step);
    }
    pipeline<Own, kTaken * kPart>(accumulators, checks_first, at_step);
  }

  // Multiplies stages until one has a scale that misfits its window.
  template <class Own, int kHeight>
  CUTLASS_DEVICE void pipeline(float* accumulators, bool checks_first, auto at_step) {
    Own decoders[kStrips];
    CUTLASS_PRAGMA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) decoders[strip] = Own(windows_[strip]);
    const auto begin = [&] {
      bool misfit = false;
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) misfit |= decoders[strip].begin(scales(strip));
      return __any_sync(kAllLanes, misfit);
    };

    Fp8Fragment fragments[2 * kBatchUnits][kStrips];
    uint2 packed[kBatchUnits][kStrips];
    const auto for_each_in = [&](int batch, auto function) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatchUnits * kStrips; ++i) function(batch * kBatchUnits + i / kStrips, i % kStrips);
    };
    const auto read = [&](int batch) {
      for_each_in(batch, [&](int unit, int strip) { packed[unit % kBatchUnits][strip] = words(strip, unit); });
    };
    const auto decode = [&](int batch) {
      for_each_in(batch, [&](int unit, int strip) {
        decoders[strip].decode(scales(strip), unit, packed[unit % kBatchUnits][strip],
                               fragments[unit % (2 * kBatchUnits)][strip]);
        for (uint32_t& word : fragments[unit % (2 * kBatchUnits)][strip]) cute::warpgroup_fence_operand(word);
      });
    };

    const auto multiply = [&](int batch) {
      using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<kUnitDepth>>;
      using Mma = decltype(cute::SM90::GMMA::rs_op_selector<typename Own::Mma, cutlass::float_e4m3_t, float, Shape>());
      cute::warpgroup_arrive();
      for_each_in(batch, [&](int unit, int strip) {
        const Fp8Fragment& a = fragments[unit % (2 * kBatchUnits)][strip];
        wgmma<Mma, kHeight>(accumulators + strip * kPerStrip, true, a[0], a[1], a[2], a[3], layout_.rows(stage_, unit));
      });
      cute::warpgroup_commit_batch();
    };
    const auto pin_accumulators = [&] {
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) pin<kHeight / 2>(accumulators + strip * kPerStrip);
    };

    // A decoder with `units` has the sums in those during its stage. They are in windows again when the loop ends.
    constexpr bool kHasUnits = requires { decoders[0].units; };
    static_assert(!kHasUnits || kStrips == 1);
    float units[2] = {1, 1};
    const auto change_units = [&](bool goes_on, bool has_sums) {
      if constexpr (kHasUnits) {
        float factors[2];
        CUTLASS_PRAGMA_UNROLL
        for (int channel = 0; channel < 2; ++channel) {
          const float next = goes_on ? decoders[0].units[channel] : 1;
          factors[channel] = next == units[channel] ? 1 : units[channel] * inverse_of(next);
          units[channel] = next;
        }
        if (!has_sums || __all_sync(kAllLanes, factors[0] == 1 && factors[1] == 1)) return;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kHeight / 2; ++i) accumulators[i] *= factors[i / 2 % 2];
      }
    };

    // 1. Decode the first batch.
    read(0);
    if (begin() && checks_first) return;
    change_units(true, /*has_sums=*/step_ > 0);
    decode(0);
    bool goes_on;
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      // 2. Start each batch's wgmmas, and decode the next once those that read its registers have ended.
      pin_accumulators();
      CUTLASS_PRAGMA_UNROLL
      for (int batch = 1; batch < kBatches; ++batch) {
        read(batch);
        multiply(batch - 1);
        if (batch > 1) cute::warpgroup_wait<1>();
        decode(batch);
      }
      multiply(kBatches - 1);
      at_step(step_);

      // 3. Begin the next stage. Then drain and release this one, as `NibbleLoop` does.
      const bool has_more = ++step_ < tile_.steps;
      if (has_more) stage_ = stages_.wait();
      read(0);
      goes_on = !begin() & has_more;
      cute::warpgroup_wait<1>();
      decode(0);
      cute::warpgroup_wait<0>();
      pin_accumulators();
      stages_.release(has_more);
      __syncwarp();
      change_units(goes_on, true);
    } while (goes_on);
  }

  // Returns the least and the greatest exponent of the scales that matter in this stage, for each of a lane's channels.
  CUTLASS_DEVICE void find_exponents(int strip, int2 (&ranges)[2]) const {
    const auto include = [](int2& range, float scale) {
      const int exponent = int(magnitude(scale) >> 23) - 127;
      if (scale != 0) range = {min(range.x, exponent), max(range.y, exponent)};
    };
    ranges[0] = ranges[1] = {SHRT_MAX, SHRT_MIN};
    float4 four;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int unit = 0; unit < kStageUnits; ++unit) {
      four = Decoder::scales(scales(strip), unit);
      const float of_registers[] = {four.x, four.y, four.z, four.w};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        // A NaN scale matters even to weights of 0.
        if (Decoder::has_weights(words(strip, unit), i) || isnan(of_registers[i]))
          include(ranges[i % 2], of_registers[i]);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int channel = 0; channel < 2; ++channel) {
      int2& range = ranges[channel];
      for (int apart : {1, 2}) {
        range = {min(range.x, __shfl_xor_sync(kAllLanes, range.x, apart)),
                 max(range.y, __shfl_xor_sync(kAllLanes, range.y, apart))};
      }
      // A channel that starts with zeros is likely to go on so, and would otherwise stop the loop at every stage.
      if (step_ == 0 && range.x > range.y) include(range, channel ? four.y : four.x);
    }
  }

  CUTLASS_DEVICE void move_windows(float* accumulators) {
    const float not_a_number = __uint_as_float(0x7fc00000);
    CUTLASS_PRAGMA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      int2 ranges[2];
      find_exponents(strip, ranges);
      float factors[2] = {1, 1};
      int moved_windows[2] = {windows_[strip][0], windows_[strip][1]};
      bool is_lost = false;
      CUTLASS_PRAGMA_UNROLL
      for (int channel = 0; channel < 2; ++channel) {
        int& window = moved_windows[channel];
        const auto [least, greatest] = ranges[channel];
        const auto holds = [&](int by) { return least - by >= Decoder::kLowest && greatest - by <= Decoder::kHighest; };
        if (holds(window)) continue;
        const int middle = (least + greatest - Decoder::kLowest - Decoder::kHighest) >> 1;
        const int moved = min(max(middle, kLeastWindow), kGreatestWindow), shift = window - moved;
        factors[channel] = !holds(moved) ? not_a_number : abs(shift) <= 126 ? two_to_the(shift) : 0;
        is_lost |= !holds(moved);
        window = moved;
      }
      if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) continue;
      if (step_ > 0 || __any_sync(kAllLanes, is_lost)) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kPerStrip; ++i) {
          float& sum = accumulators[strip * kPerStrip + i];
          const float moved = sum * factors[i / 2 % 2];
          const bool leaves_range = sum != 0 & (fabsf(moved) < 0x1p-100f | fabsf(moved) > 0x1p110f);
          sum = leaves_range ? not_a_number : moved;
          is_lost |= leaves_range;
        }
      }
      const uint32_t lost = is_lost ? Windows::kLost : windows_[strip].bits & Windows::kLost;
      windows_[strip].bits = Windows::of(moved_windows[0], moved_windows[1]).bits | lost;
    }
  }

  template <bool kHasMoved>
  CUTLASS_DEVICE void scale(float* accumulators, const float (&row_scales)[kOwnRows]) const {
    const auto beyond_usual = [&](int strip, int channel) {
      return two_to_the(windows_[strip][channel] - Decoder::kUsualWindow);
    };
    CUTLASS_PRAGMA_UNROLL
    for (int row = 0; row < 2 * kPerStrip; row += 8) {
      if (row % 32 == 0 && row >= tile_.rows) break;
      const float own = row_scales[row / 32] * (two_to_the(Decoder::kUsualWindow) * Decoder::kUnit);
      CUTLASS_PRAGMA_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const float factor = __shfl_sync(kAllLanes, own, row % 32 + 2 * in_quad_ + odd);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kStrips; ++i) {
          float& sum = accumulators[i / 2 * kPerStrip + row / 2 + i % 2 * 2 + odd];
          sum = __fmul_rn(sum, kHasMoved ? factor * beyond_usual(i / 2, i % 2) : factor);
        }
      }
    }
  }

  template <class PlaceOf>
  CUTLASS_DEVICE void repair(float* accumulators, PlaceOf place_of) const {
    const int begin = tile_.first_step * kStageUnits, end = begin + tile_.steps * kStageUnits;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < kStrips * kPerStrip; first += 4) {
      const int strip = first / kPerStrip, row = first % kPerStrip * 2;
      const Windows windows = strip ? windows_[kStrips - 1] : windows_[0];
      if (row >= tile_.rows || !__any_sync(kAllLanes, windows.bits & Windows::kLost)) continue;
      const int thread = own_thread();
      const float4 exact = exact_sums<Codec>(factors_, format_, tile_.group, place_of(thread / 32, strip), thread % 32,
                                             source(row + thread % 32 / 4), begin, end);
      const float four[] = {exact.x, exact.y, exact.z, exact.w};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kStrips * kPerStrip; ++i) {  // Registers cannot be indexed at run time.
        if (i / 4 * 4 == first && isnan(accumulators[i])) accumulators[i] = four[i % 4];
      }
    }
  }

  const W4A8Factors& factors_;
  const NibbleScales& format_;
  const Layout& layout_;
  Stages& stages_;
  const W4A8Tile tile_;
  const uint8_t* stage_;
  Windows windows_[kStrips];
  const int in_quad_ = own_thread() % 4;
  int step_ = 0;
};

}  // namespace jax_cutlass::sm90
