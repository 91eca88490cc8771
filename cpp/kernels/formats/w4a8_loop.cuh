// This is Hopper's W4A8 main loop, which the persistent kernel and the wgmma streamer share.
//
// The FP8 tensor cores cut each term off at the 14th bit of its sum, which would lose much of a long sum of one sign.
// So the sums are promoted to totals in other registers: after each stage if INT4's scales multiply them, and otherwise
// after every `kChunkSteps` stages.
#pragma once

#include "kernels/formats/w4a8_pipeline.cuh"
#include "kernels/formats/w4a8_repair.cuh"
#include "kernels/formats/w4a8_windows.cuh"

namespace jax_cutlass::sm90 {

// With long groups, each sum needs a whole register for its total, so a tile has at most so many rows.
constexpr int kLongGroupRows = 192;

// A warp multiplies its strips of one group's weights by some work rows, over `steps` stages, at least one.
struct W4A8Tile {
  int group, first_row, rows, first_step, steps;

  // Returns the row of x that one of the tile's rows reads, or any row if it is past the tile's end.
  CUTLASS_DEVICE int source(const W4A8Factors& factors, int row) const {
    return factors.source(first_row + min(row, rows - 1));
  }
};

// This holds the scales of a tile's rows, which it fetches while the tile is multiplied.
template <class Scales>
concept IsRowScales = requires(Scales& scales, int row) {
  scales.start();  // The tile's first stage has come by then, so the kernel that wrote the scales has ended.
  scales.finish();
  { scales.pair(row) } -> std::same_as<float2>;  // These are for a lane's two of the eight rows from `row` on.
};

template <class Codec, class Element, class Layout, class Stages>
class W4A8Loop {
  using Decoder = Fp8Decoder<Codec>;
  using Place = W4A8Place<Layout, Stages>;
  static constexpr int kStrips = Layout::kStrips, kPerStrip = Layout::kAccumulatorsPerStrip, kRows = 2 * kPerStrip;
  // A tile's height is a multiple of this, or of 16 where each row costs the most. The rarest loops have one height.
  static constexpr int kCoarse = kRows > 64 ? 32 : 16;
  static constexpr bool kIsFloat16 = std::is_same_v<Element, Float16>;
  static constexpr int kChunkSteps = 8;  // Terms of one sign then lose about 1%. Promoting takes 7% of the time.

 public:
  CUTLASS_DEVICE W4A8Loop(const W4A8Factors& factors, const NibbleScales& format, const Layout& layout, Stages& stages,
                          const W4A8Tile& tile)
      : factors_(factors), tile_(tile), place_{format, layout, stages, tile.first_step, tile.steps, own_thread() % 4} {}

  // Turns accumulators of 0 into the tile's product. `place_of(warp, strip)` gives a `StripPlace`.
  template <IsRowScales RowScales, class PlaceOf>
  CUTLASS_DEVICE void run(float* accumulators, RowScales& row_scales, PlaceOf place_of) {
    place_.stage = place_.stages.wait();
    row_scales.start();
    const Windows usual = Windows::of(Decoder::kUsualWindow, Decoder::kUsualWindow);
    for (Windows& windows : windows_) windows = usual;
    if constexpr (std::is_same_v<Codec, Int4>) {
      has_long_groups(place_.format) ? multiply_long_groups(accumulators) : multiply_in_windows(accumulators);
    } else {
      multiply_in_windows(accumulators);
    }

    row_scales.finish();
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

  // Calls `function` with the least height that holds the tile, from `kMost` down in steps of `kGrain`. Decoding takes
  // as long at any height, so the lowest of a tall tile's are not worth their code.
  template <int kMost, int kGrain>
  CUTLASS_DEVICE void with_height(auto function) const {
    if constexpr (kMost - kGrain >= (kRows > 64 ? 64 : 16)) {
      if (tile_.rows <= kMost - kGrain) return with_height<kMost - kGrain, kGrain>(function);
    }
    function.template operator()<kMost>();
  }

  // Calls `function` with the first of each eight of the tile's rows, and some past its end.
  CUTLASS_DEVICE void for_each_eight(auto function) const {
    CUTLASS_PRAGMA_UNROLL
    for (int row = 0; row < kRows; row += 8) {
      if (row % 64 == 0 && row >= tile_.rows) break;
      function(row);
    }
  }

  CUTLASS_DEVICE void multiply_long_groups(float* totals) {
    if (has_plain_scales<Element>(place_.format))
      return multiply_long_groups<LongGroupDecoder<Element, true>, kIsFloat16 ? kCoarse : 16>(totals);
    multiply_long_groups<LongGroupDecoder<Element, false>, kCoarse>(totals);
  }

  template <class Own, int kGrain>
  CUTLASS_DEVICE void multiply_long_groups(float* totals) {
    with_height<cute::min(kRows, kLongGroupRows), kGrain>([&]<int kHeight>() __attribute__((always_inline)) {
      float sums[kStrips * kHeight / 2] = {};
      using Pipeline = W4A8Pipeline<Own, kHeight, kHeight / 2, Place>;
      typename Pipeline::Registers own;
      Pipeline pipeline(place_, sums, own);
      pipeline.start();
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        float2 units[kStrips];
        for (int strip = 0; strip < kStrips; ++strip) units[strip] = own.decoders[strip].units;
        pipeline.template advance</*kReplaces=*/true>();
        pipeline.drain();
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kStrips * kHeight / 2; ++i) {
          const int strip = i / (kHeight / 2), in_strip = i % (kHeight / 2);
          float& total = totals[strip * kPerStrip + in_strip];
          total = fmaf(sums[i], i / 2 % 2 ? units[strip].y : units[strip].x, total);
        }
      } while (place_.step < tile_.steps);
      for (int strip = 0; strip < kStrips; ++strip) {
        if (own.decoders[strip].may_overflow()) windows_[strip].bits |= Windows::kLost;
      }
    });
  }

  CUTLASS_DEVICE void multiply_in_windows(float* sums) {
    uint32_t totals[kStrips * kPerStrip / 2] = {};
    CUTLASS_PRAGMA_NO_UNROLL
    for (bool has_stopped = false; place_.step < tile_.steps; has_stopped = true) {
      CUTLASS_PRAGMA_UNROLL
      for (int strip = 0; strip < kStrips && has_stopped; ++strip) {
        move_windows<Decoder, kPerStrip>(place_, strip, windows_[strip], sums + strip * kPerStrip,
                                         totals + strip * kPerStrip / 2);
      }
      if constexpr (!std::is_same_v<Codec, Int4>) {
        multiply_while_fitting<Decoder, kCoarse>(sums, totals, has_stopped);
      } else if (has_plain_scales<Element>(place_.format) && place_.format.units_per_group <= 2) {
        multiply_while_fitting<ShortGroupDecoder<Element, true>, kIsFloat16 ? kRows : kCoarse>(sums, totals,
                                                                                               has_stopped);
      } else {
        multiply_while_fitting<ShortGroupDecoder<Element, false>, kRows>(sums, totals, has_stopped);
      }
    }
    if (tile_.steps <= kChunkSteps) return;
    for_each_eight([&](int row) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int first = i / 2 * kPerStrip + row / 2 + i % 2 * 2;
        const float2 total = unpack<BFloat16>(totals[first / 2]);
        sums[first] += total.x, sums[first + 1] += total.y;
      }
    });
  }

  // Multiplies stages until one has a scale that misfits its window. After `move_windows`, the first is taken as it is.
  template <class Own, int kGrain>
  CUTLASS_DEVICE void multiply_while_fitting(float* sums, uint32_t* totals, bool has_moved) {
    with_height<kRows, kGrain>([&]<int kHeight>() __attribute__((always_inline)) {
      using Pipeline = W4A8Pipeline<Own, kHeight, kPerStrip, Place>;
      typename Pipeline::Registers own;
      Pipeline pipeline(place_, sums, own);
      for (int strip = 0; strip < kStrips; ++strip) own.decoders[strip] = Own(windows_[strip]);
      if (pipeline.start() && !has_moved) return;
      bool misfit;
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        // The first test keeps ptxas from moving the drain ahead of the decoding. A warpgroup's warps must all drain at
        // one instruction, so the test on which they may differ comes after it.
        const int end = min((place_.step | (kChunkSteps - 1)) + 1, tile_.steps);
        CUTLASS_PRAGMA_NO_UNROLL
        while (misfit = pipeline.template advance</*kReplaces=*/false>(), place_.step < end) {
          pipeline.drain();
          if (misfit) return;
        }
        pipeline.drain();
        if (place_.step == tile_.steps) return;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kStrips * kPerStrip; i += 2) {
          if (i % kPerStrip < kHeight / 2) promote(sums[i], sums[i + 1], totals[i / 2]);
        }
      } while (!misfit);
    });
  }

  template <bool kHasMoved>
  CUTLASS_DEVICE void scale(float* accumulators, const auto& row_scales) const {
    for_each_eight([&](int row) {
      const float2 pair = row_scales.pair(row);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * kStrips; ++i) {
        const float factor = (i % 2 ? pair.y : pair.x) * (two_to_the(Decoder::kUsualWindow) * Decoder::kUnit);
        const float beyond_usual = two_to_the(windows_[i / 4][i / 2 % 2] - Decoder::kUsualWindow);
        float& sum = accumulators[i / 4 * kPerStrip + row / 2 + i % 4];
        // Two factors whose product is out of range lie on one side of 1, and can be applied in turn.
        const float both = kHasMoved ? factor * beyond_usual : factor;
        const bool is_in_range = !kHasMoved || (both >= 0x1p-126f && both <= 0x1p127f);
        sum = is_in_range ? __fmul_rn(sum, both) : __fmul_rn(sum, factor) * beyond_usual;
      }
    });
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
      const float4 exact = exact_sums<Codec>(factors_, place_.format, tile_.group, place_of(thread / 32, strip),
                                             thread % 32, tile_.source(factors_, row + thread % 32 / 4), begin, end);
      const float four[] = {exact.x, exact.y, exact.z, exact.w};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kStrips * kPerStrip; ++i) {  // Registers cannot be indexed at run time.
        if (i / 4 * 4 == first && !isfinite(accumulators[i])) accumulators[i] = four[i % 4];
      }
    }
  }

  const W4A8Factors& factors_;
  const W4A8Tile tile_;
  Place place_;
  Windows windows_[kStrips];
};

}  // namespace jax_cutlass::sm90
