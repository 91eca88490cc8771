// Lets the epilogues of `UnswappedFp8` leave a result in FP8, as the quantizing kernel would from its 16 bits.
// Four lanes share a row, and each stores 16 columns of a panel.
#pragma once

#include "kernels/common/contract.h"
#include "kernels/formats/fp8_quantize.cuh"
#include "kernels/persistent/epilogue/io.cuh"
#include "kernels/persistent/mainloop/unswapped_fp8.cuh"

namespace jax_cutlass::persistent {

constexpr int kWarpRows = UnswappedFp8::kHalf / kWarpsPerWarpgroup;

// A thread holds this part of 64 rows of a panel, as [8 columns][row][column].
using PanelAccumulators = float[UnswappedFp8::kAccumulatorsPerHalf / 2];

// Returns which of its warp's rows is this thread's first or second.
CUTLASS_DEVICE int row_in_warp(int own) { return own * 8 + lane() / 4; }

CUTLASS_DEVICE uint32_t largest_in_row(uint32_t own) {
  for (int lanes : {1, 2}) own = max(own, __shfl_xor_sync(kAllLanes, own, lanes));
  return own;
}

struct QuantizedOutput {
  uint8_t* values = nullptr;
  float* scales;
  int rows, columns;

  QuantizedOutput() = default;
  explicit QuantizedOutput(const Factor& result)
      : values(result.values.as<uint8_t>()),
        scales(result.scales.as<float>()),
        rows(result.values.rows()),
        columns(result.values.columns()) {
    require(!result || columns % 16 == 0, "rows to quantize to FP8 must be a multiple of 16 long");
  }

  CUTLASS_DEVICE explicit operator bool() const { return values != nullptr; }

  // `first_column` is where a panel starts. The lane with a block's first column also stores the scale.
  CUTLASS_DEVICE void store(int row, int first_column, uint4 bytes, float scale) const {
    const int column = first_column + lane() % 4 * 16;
    if (column >= columns) return;
    *reinterpret_cast<uint4*>(values + int64_t(row) * columns + column) = bytes;
    if (column % kFp8Block == 0) scales[int64_t(column / kFp8Block) * rows + row] = scale;
  }

  // Quantizes a warp's `count` rows of one or two panels that it has in registers. The other consumer `shares` their
  // block if it has the block's other panel, and then makes the same call.
  template <class Element, int kPanels>
  CUTLASS_DEVICE void quantize_output(const PanelAccumulators* panels, int first_row, int count, int first_column,
                                      bool shares, ConsumerContext& context) const {
    uint32_t words[2][kPanels][8], largest[2] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int own = 0; own < 2; ++own) {
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) {
          words[own][panel][i] = pack<Element>(panels[panel][4 * i + 2 * own], panels[panel][4 * i + 2 * own + 1]);
        }
        // A panel past the last column holds anything.
        if (first_column + panel * kPanel >= columns) continue;
        largest[own] = max(largest[own], largest_in<Element>(words[own][panel]));
      }
      largest[own] = largest_in_row(largest[own]);
    }
    if (shares) exchange(largest, context);

    CUTLASS_PRAGMA_UNROLL
    for (int own = 0; own < 2; ++own) {
      const float scale = scale_for(largest[own]), inverse = inverse_of(scale);
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        uint32_t fours[4];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          fours[i] = four_to_fp8<Element>(words[own][panel][2 * i], words[own][panel][2 * i + 1], inverse);
        }
        const uint4 bytes = adjacent(fours);
        if (row_in_warp(own) < count) store(first_row + row_in_warp(own), first_column + panel * kPanel, bytes, scale);
      }
    }
  }

 private:
  // Exchanges maxima with the warp of the other consumer that has the same rows.
  static CUTLASS_DEVICE void exchange(uint32_t (&largest)[2], ConsumerContext& context) {
    auto& maxima = context.shared.row_maxima;
    const int quad = UnswappedFp8::own_quad(), barrier = 1 + kConsumers + Fragment::warp();
    if (lane() % 4 == 0) maxima[context.consumer][quad] = {largest[0], largest[1]};
    ptx::sync(barrier, 32 * kConsumers);
    const uint2 others = maxima[1 - context.consumer][quad];
    ptx::sync(barrier, 32 * kConsumers);
    largest[0] = max(largest[0], others.x), largest[1] = max(largest[1], others.y);
  }

  // Of columns `16 * i` on, `fours[i]` has this lane's two of each eight. Lane `i` of a row collects them all.
  static CUTLASS_DEVICE uint4 adjacent(uint32_t (&fours)[4]) {
    for (int bit : {1, 2}) {
      const bool upper = lane() & bit;
      for (int low : {0, 3 - bit}) {
        const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? fours[low] : fours[low + bit], bit);
        fours[low] = upper ? got : fours[low], fours[low + bit] = upper ? fours[low + bit] : got;
      }
    }
    return {__byte_perm(fours[0], fours[1], 0x5410), __byte_perm(fours[2], fours[3], 0x5410),
            __byte_perm(fours[0], fours[1], 0x7632), __byte_perm(fours[2], fours[3], 0x7632)};
  }
};

}  // namespace jax_cutlass::persistent
