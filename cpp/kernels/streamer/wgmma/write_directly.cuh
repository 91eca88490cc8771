// The wgmma streamer's epilogue for the common products. Each warp rounds its own sums, and turns them into rows in
// memory of its own, so it waits for no other warp.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/streamer/wgmma/ring.cuh"
#include "kernels/streamer/wgmma/shape.cuh"

namespace jax_cutlass::streamer {

// A warp's sums are one part, or one in each half of the tile's channels. A part is a run of 16 x 16 patches: along the
// tokens if the shape is swapped, and otherwise along the channels.
template <class Element, class Shape>
class DirectWriter {
  static constexpr bool kIsSwapped = Shape::kIsSwapped;
  static constexpr int kParts = kIsSwapped ? Shape::kWarpStrips : 2, kPartSums = Shape::kSums / kParts;
  static constexpr int kPatches = kPartSums / 8, kPartChannels = Shape::kChannels / kParts;
  static constexpr int kRows = kIsSwapped ? Shape::kTokens : 16, kChunks = kIsSwapped ? 2 : kPartChannels / 8;
  static constexpr int kPitch = 16 * (kChunks + 1);  // An odd number of chunks has no bank conflicts.
  static_assert(Shape::kThreads / 32 * kRows * kPitch <= Shape::kSumBytes);

 public:
  static bool takes(const Params& p) {
    // A layer's own routing drops no row.
    const bool has_plain_rows = !(p.scatter || p.row_scale || p.alpha || p.c) && (!p.gather || p.activated);
    return has_plain_rows && p.x_rows > 0 && p.split.divisor == 1 && p.n % 8 == 0 && !p.out.is_float32 &&
           (!p.activated || (p.gated && kParts == 2 && !p.pre));
  }

  static CUTLASS_DEVICE bool needs_terms(const Params& p) { return p.bias || p.bias_up || p.channel_scales[0]; }

  template <class Terms>
  static CUTLASS_DEVICE void write(const Params& p, const Tile& tile, const Terms& terms, float (&sums)[Shape::kSums],
                                   uint8_t* room) {
    const int warp = sm90::uniform(threadIdx.x / 32);
    const int first_row = kIsSwapped ? 0 : 16 * warp, first_channel = kIsSwapped ? 16 * warp : 0;
    const int rows = tile.rows - first_row;
    if (takes_one_tile<Shape>(p) || needs_terms(p)) ptx::sync(1, Shape::kThreads);
    if (needs_terms(p)) {
      apply(terms, first_channel, sums);
      if (Shape::kIsPersistent) ptx::sync(1, Shape::kThreads);
    }
    if constexpr (kParts == 2) {
      if (p.gated) activate(p.activation, rows, sums);
    }

    uint8_t* own = room + warp * kRows * kPitch;
    CUTLASS_PRAGMA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (part > 0 && p.gated) break;
      const int column = tile.strip * strip_width(p, Shape::kChannels) + part * kPartChannels + first_channel;
      round_into(own, rows, sums + part * kPartSums);
      __syncwarp();
      store(p, own, tile.first_row + first_row, rows, column);
      __syncwarp();
    }
  }

 private:
  static CUTLASS_DEVICE bool has(int patch, int rows) { return !kIsSwapped || patch == 0 || 16 * patch < rows; }

  template <class Terms>
  static CUTLASS_DEVICE void apply(const Terms& terms, int first_channel, float (&sums)[Shape::kSums]) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Shape::kSums; ++i) {
      const int in_part = kIsSwapped ? lane() / 4 + i / 2 % 2 * 8 : lane() % 4 * 2 + i % kPartSums / 4 * 8 + i % 2;
      const int channel = first_channel + i / kPartSums * kPartChannels + in_part;
      sums[i] = fmaf(sums[i], terms.scales[channel], terms.bias[channel]);
    }
  }

  static CUTLASS_DEVICE void activate(const ActivationFunction& activation, int rows, float (&sums)[Shape::kSums]) {
    activation.visit([&](auto function) {
      CUTLASS_PRAGMA_UNROLL
      for (int patch = 0; patch < kPatches; ++patch) {
        if (!has(patch, rows)) break;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 8 * patch; i < 8 * patch + 8; ++i) sums[i] = function(sums[i], sums[kPartSums + i]).value;
      }
    });
  }

  static CUTLASS_DEVICE void round_into(uint8_t* own, int rows, const float* sums) {
    using Store = std::conditional_t<kIsSwapped, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    const int row = kIsSwapped ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    uint8_t* first = own + row * kPitch + 16 * (kIsSwapped ? lane() / 8 % 2 : lane() / 16);
    CUTLASS_PRAGMA_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) {
      if (!has(patch, rows)) break;
      const auto word = [&](int i) { return pack<Element>(sums[8 * patch + 2 * i], sums[8 * patch + 2 * i + 1]); };
      Store::copy(word(0), word(1), word(2), word(3),
                  *reinterpret_cast<cute::uint128_t*>(first + patch * (kIsSwapped ? 16 * kPitch : 32)));
    }
    ptx::compiler_fence();
  }

  static CUTLASS_DEVICE void store(const Params& p, const uint8_t* own, int first_row, int rows, int first_column) {
    constexpr int kLanes = kChunks & -kChunks, kRowsAtOnce = 32 / kLanes, kRounds = kChunks / kLanes;
    const int own_row = lane() / kLanes, own_chunk = lane() % kLanes, columns = p.n - first_column - 8 * own_chunk;
    Element* out = static_cast<Element*>(p.out.data) + int64_t{first_row + own_row} * p.n + first_column;
    uint4 chunks[kPatches];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPatches; ++i) {
      const int row = own_row + i / kRounds * kRowsAtOnce, chunk = own_chunk + i % kRounds * kLanes;
      chunks[i] = reinterpret_cast<const uint4*>(own + row * kPitch)[chunk];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPatches; ++i) {
      const int row = i / kRounds * kRowsAtOnce, chunk = i % kRounds * kLanes;
      if (own_row + row < rows && 8 * chunk < columns) {
        reinterpret_cast<uint4*>(out + int64_t{row} * p.n)[own_chunk + chunk] = chunks[i];
      }
    }
  }
};

}  // namespace jax_cutlass::streamer
