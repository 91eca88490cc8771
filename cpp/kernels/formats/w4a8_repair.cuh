// Works out again the sums that W4A8's main loop has lost, where no window holds a channel's scales. It is slow: one
// warp reads its factors from global memory, multiplies them in 16 bits, and scales each slice's sums in float32.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "kernels/arch/ptx.cuh"
#include "kernels/formats/int4_decoders.cuh"

namespace jax_cutlass {

// This is where a W4A8 product's factors lie in global memory.
struct W4A8Factors {
  struct Half {
    const uint8_t *values, *scales, *zero_points;
    int first_strip;
  } halves[2];
  const uint8_t* x;
  const float* x_scales;
  const int* gather;
  int x_rows, units, strips, scales_per_strip;

  W4A8Factors(const Factor& rows, const Factor& w, const Factor& up_w, int first_up_channel, const Tensor& gather)
      : halves{half_of(w, 0), half_of(up_w, first_up_channel)},
        x(rows.values.as<uint8_t>()),
        x_scales(rows.scales.as<float>()),
        gather(gather.as<int>()),
        x_rows(rows.values.rows()),
        units(rows.values.columns() / kUnitDepth),
        strips(w.values.rows()),
        scales_per_strip(NibbleScales(w).count(w.scales)) {
    require(rows.values.columns() % kUnitDepth == 0 && rows.group_size > 0,
            "against 4-bit weights, FP8 rows need one scale each, and must be multiples of 32 long");
    // An empty x has all its work rows dropped, which then only need something to read.
    if (x_rows == 0) x_rows = 1, x = halves[0].values, x_scales = w.values.as<float>();
  }

  // Returns the row of x that a work row reads, or any row if it is dropped. With no index, all may share one.
  CUTLASS_DEVICE int source(int work_row) const {
    return min(unsigned(gather ? gather[work_row] : work_row), unsigned(x_rows - 1));
  }

 private:
  static Half half_of(const Factor& w, int first_channel) {
    const Tensor& readable = w.zero_points ? w.zero_points : w.scales;
    return {w.values.as<uint8_t>(), w.scales.as<uint8_t>(), readable.as<uint8_t>(), first_channel / kUnitChannels};
  }
};

// This names one strip of 16 channels: the gate or the up half of the weights, and its place there.
struct StripPlace {
  int half, strip;
};

// Returns this lane's four sums of a strip with eight rows, over the units `[begin, end)`. `row` is the row of x for
// `lane / 4`.
template <class Codec>
CUTLASS_DEVICE float4 exact_sums(const W4A8Factors& factors, const NibbleScales& format, int group, StripPlace place,
                                 int lane, int row, int begin, int end) {
  const W4A8Factors::Half& w = factors.halves[place.half];
  const uint32_t strip = group * factors.strips + w.first_strip + place.strip;
  const float own_scale = factors.x_scales[row];
  float sums[4] = {};
  CUTLASS_PRAGMA_NO_UNROLL
  for (int slice = 2 * begin; slice < 2 * min(end, factors.units); ++slice) {
    // Nothing is computed ahead of its slice, for lack of registers.
    const int unit = slice / 2, half = slice % 2, own = ptx::opaque(lane);
    const auto* line =
        reinterpret_cast<const uint32_t*>(factors.x + (int64_t{row} * factors.units + unit) * kUnitDepth);
    const uint32_t b = permute(line[4 * half + own % 4], 0, 0x3120);

    const uint32_t word = reinterpret_cast<const uint32_t*>(w.values + (int64_t{strip} * factors.units + unit) *
                                                                           kUnitBytes)[2 * own + half];
    const int64_t pair =
        int64_t{strip} * factors.scales_per_strip + format.group_of(unit) * kUnitChannels + own / 4 * 2;
    const typename Rounded<Codec>::template Group<BFloat16> weights(format, w.scales + pair * format.bytes,
                                                                    w.zero_points + pair);
    const auto a = [&](int i) { return as_word(half ? weights.centred(word, 4 + i) : weights.centred(word, i)); };
    float fresh[4];
    cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(fresh[0], fresh[1], fresh[2], fresh[3], a(0), a(1), a(2), a(3),
                                              widen_fp8<BFloat16>(b, 0), widen_fp8<BFloat16>(b, 1), 0, 0, 0, 0);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float row_scale = __shfl_sync(kAllLanes, own_scale, own % 4 * 8 + i % 2 * 4);
      sums[i] = fmaf(fresh[i] * row_scale, i < 2 ? weights.scales.x : weights.scales.y, sums[i]);
    }
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace jax_cutlass
