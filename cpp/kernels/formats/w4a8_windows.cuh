// Holds the sums of W4A8's weights that have their scales in their bytes.
//
// A channel's sums are in units of 2^window. Each starts with a window that suits trained weights, and a warp moves it,
// and rescales the sums, at a stage whose scales it does not hold. If no window holds one stage's scales, or a sum
// would leave float32's range, the sum becomes NaN, and is repaired at the end. A channel's windows depend on its own
// scales alone, so that no kernel's tiles change a bit of its results.
#pragma once

#include "kernels/formats/fp8_decoders.cuh"

namespace jax_cutlass::sm90 {

// Moves all of two sums that bfloat16 can hold into their `total`. They keep the rest, so nothing is rounded away, and
// the total needs only one more register for each two.
CUTLASS_DEVICE void promote(float& first, float& second, uint32_t& total) {
  const float2 before = unpack<BFloat16>(total);
  first += before.x, second += before.y;
  total = pack<BFloat16>(first, second);
  const float2 after = unpack<BFloat16>(total);
  first -= after.x, second -= after.y;
}

// Returns the least and the greatest exponent of the scales that matter in this stage, for each of a lane's channels.
template <class Decoder>
CUTLASS_DEVICE void find_exponents(const auto& place, int strip, int2 (&ranges)[2]) {
  const auto include = [](int2& range, float scale) {
    const int exponent = int(magnitude(scale) >> 23) - 127;
    if (scale != 0) range = {min(range.x, exponent), max(range.y, exponent)};
  };
  ranges[0] = ranges[1] = {SHRT_MAX, SHRT_MIN};
  float4 four;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int unit = 0; unit < kStageUnits; ++unit) {
    four = Decoder::scales(place.template scales<Decoder>(strip), unit);
    const float of_registers[] = {four.x, four.y, four.z, four.w};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      // A NaN scale matters even to weights of 0.
      if (Decoder::has_weights(place.words(place.stage, strip, unit), i) || isnan(of_registers[i]))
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
    if (place.step == 0 && range.x > range.y) include(range, channel ? four.y : four.x);
  }
}

// Makes a strip's `windows` hold this stage's scales, and brings its `kCount` sums, with their totals, into them.
template <class Decoder, int kCount>
CUTLASS_DEVICE void move_windows(const auto& place, int strip, Windows& windows, float* sums, uint32_t* totals) {
  constexpr int kLeastWindow = -120, kGreatestWindow = 114;  // No window holds infinity or NaN.
  const float not_a_number = __uint_as_float(0x7fc00000);
  int2 ranges[2];
  find_exponents<Decoder>(place, strip, ranges);
  float factors[2] = {1, 1};
  int moved_windows[2] = {windows[0], windows[1]};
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
  if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) return;
  if (place.step > 0 || __any_sync(kAllLanes, is_lost)) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const float factor = factors[i / 2 % 2];
      const auto move = [&](float& sum, float total) {
        const float size = fabsf(sum) + fabsf(total), moved = size * factor;
        const bool leaves_range = size != 0 & (moved < 0x1p-100f | moved > 0x1p110f);
        sum = leaves_range ? not_a_number : sum * factor;
        is_lost |= leaves_range;
        return total * factor;
      };
      const float2 total = unpack<BFloat16>(totals[i / 2]);
      totals[i / 2] = pack<BFloat16>(move(sums[i], total.x), move(sums[i + 1], total.y));
    }
  }
  const uint32_t lost = is_lost ? Windows::kLost : windows.bits & Windows::kLost;
  windows.bits = Windows::of(moved_windows[0], moved_windows[1]).bits | lost;
}

}  // namespace jax_cutlass::sm90
