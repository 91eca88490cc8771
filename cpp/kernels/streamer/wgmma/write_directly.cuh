// This is the wgmma streamer's epilogue for the common products. Each warp converts its own accumulators to 16 bits,
// and turns them into rows in shared memory of its own, so it waits for no other warp.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/epilogue_math.cuh"
#include "kernels/streamer/wgmma/ring.cuh"
#include "kernels/streamer/wgmma/shape.cuh"

namespace jax_cutlass::streamer {

// A warp's accumulators are one part, or one in each half of the tile's channels. A part is a run of 16 x 16 fragments:
// along the tokens if the shape is swapped, and otherwise along the channels.
template <class Element, class Shape>
class DirectWriter {
  static constexpr bool kIsSwapped = Shape::kIsSwapped;
  static constexpr int kParts = kIsSwapped ? Shape::kWarpStrips : 2, kPartAccumulators = Shape::kAccumulators / kParts;
  static constexpr int kFragments = kPartAccumulators / 8, kPartChannels = Shape::kChannels / kParts;
  static constexpr int kRows = kIsSwapped ? Shape::kTokens : 16, kChunks = kIsSwapped ? 2 : kPartChannels / 8;
  static constexpr int kPitch = 16 * (kChunks + 1);  // An odd number of chunks has no bank conflicts.
  static_assert(Shape::kThreads / 32 * kRows * kPitch <= Shape::kAccumulatorBytes);

 public:
  static bool takes(const Params& p) {
    // A layer's own routing drops no row.
    const bool has_plain_rows = !(p.scatter || p.row_scale || p.alpha || p.c) && (!p.gather || p.activated);
    return has_plain_rows && p.x_rows > 0 && p.split.divisor == 1 && p.n % 8 == 0 && !p.out.is_float32 &&
           (!p.activated || (p.gated && kParts == 2 && !p.pre));
  }

  static CUTLASS_DEVICE bool needs_terms(const Params& p) { return p.bias || p.bias_up || p.channel_scales[0]; }

  template <class Terms>
  static CUTLASS_DEVICE void write(const Params& p, const Tile& tile, const Terms& terms,
                                   float (&accumulators)[Shape::kAccumulators], uint8_t* room) {
    const int warp = sm90::uniform(threadIdx.x / 32);
    const int first_row = kIsSwapped ? 0 : 16 * warp, first_channel = kIsSwapped ? 16 * warp : 0;
    const int rows = tile.rows - first_row;
    if (takes_one_tile<Shape>(p) || needs_terms(p)) ptx::sync(1, Shape::kThreads);
    if (needs_terms(p)) {
      apply(terms, first_channel, accumulators);
      if (Shape::kIsPersistent) ptx::sync(1, Shape::kThreads);
    }
    if constexpr (kParts == 2) {
      if (p.gated) activate(p.activation, rows, accumulators);
    }

    uint8_t* own = room + warp * kRows * kPitch;
    CUTLASS_PRAGMA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (part > 0 && p.gated) break;
      const int column = tile.strip * strip_width(p, Shape::kChannels) + part * kPartChannels + first_channel;
      pack_into(own, rows, accumulators + part * kPartAccumulators);
      __syncwarp();
      store(p, own, tile.first_row + first_row, rows, column);
      __syncwarp();
    }
  }

 private:
  static CUTLASS_DEVICE bool has(int fragment, int rows) {
    return !kIsSwapped || fragment == 0 || 16 * fragment < rows;
  }

  template <class Terms>
  static CUTLASS_DEVICE void apply(const Terms& terms, int first_channel, float (&accumulators)[Shape::kAccumulators]) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Shape::kAccumulators; ++i) {
      const int in_part =
          kIsSwapped ? lane() / 4 + i / 2 % 2 * 8 : lane() % 4 * 2 + i % kPartAccumulators / 4 * 8 + i % 2;
      const int channel = first_channel + i / kPartAccumulators * kPartChannels + in_part;
      accumulators[i] = scale_and_bias(accumulators[i], terms.scales[channel], terms.bias[channel]);
    }
  }

  static CUTLASS_DEVICE void activate(const ActivationFunction& activation, int rows,
                                      float (&accumulators)[Shape::kAccumulators]) {
    activation.visit([&](auto function) {
      CUTLASS_PRAGMA_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        if (!has(fragment, rows)) break;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 8 * fragment; i < 8 * fragment + 8; ++i)
          accumulators[i] = function(accumulators[i], accumulators[kPartAccumulators + i]).value;
      }
    });
  }

  static CUTLASS_DEVICE void pack_into(uint8_t* own, int rows, const float* accumulators) {
    using Store = std::conditional_t<kIsSwapped, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    const int row = kIsSwapped ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    uint8_t* first = own + row * kPitch + 16 * (kIsSwapped ? lane() / 8 % 2 : lane() / 16);
    CUTLASS_PRAGMA_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (!has(fragment, rows)) break;
      const auto word = [&](int i) {
        return pack<Element>(accumulators[8 * fragment + 2 * i], accumulators[8 * fragment + 2 * i + 1]);
      };
      Store::copy(word(0), word(1), word(2), word(3),
                  *reinterpret_cast<cute::uint128_t*>(first + fragment * (kIsSwapped ? 16 * kPitch : 32)));
    }
    ptx::compiler_fence();
  }

  static CUTLASS_DEVICE void store(const Params& p, const uint8_t* own, int first_row, int rows, int first_column) {
    constexpr int kLanes = kChunks & -kChunks, kRowsAtOnce = 32 / kLanes, kPasses = kChunks / kLanes;
    const int own_row = lane() / kLanes, own_chunk = lane() % kLanes, columns = p.n - first_column - 8 * own_chunk;
    Element* out = static_cast<Element*>(p.out.data) + int64_t{first_row + own_row} * p.n + first_column;
    uint4 chunks[kFragments];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      const int row = own_row + i / kPasses * kRowsAtOnce, chunk = own_chunk + i % kPasses * kLanes;
      chunks[i] = reinterpret_cast<const uint4*>(own + row * kPitch)[chunk];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      const int row = i / kPasses * kRowsAtOnce, chunk = i % kPasses * kLanes;
      if (own_row + row < rows && 8 * chunk < columns) {
        reinterpret_cast<uint4*>(out + int64_t{row} * p.n)[own_chunk + chunk] = chunks[i];
      }
    }
  }
};

}  // namespace jax_cutlass::streamer
