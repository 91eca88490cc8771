// Moves a tile's two operands from global memory to a stage of the ring, and from there to MMA fragments.
//
// This is swap-AB: weights take the MMA's 16-wide M side and tokens its N side, which is only 8 wide.
//
// `Shape` is a row of either family's table of variants, with a recipe. ring.cuh states the interface of operands.
//
// Within a stage, places along k count 16-bit words. Where k runs along the rows of memory, a fragment of float32 then
// has the same layout as a 16-bit one.
#pragma once

#include <cstdint>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>
#include <type_traits>

#include "kernels/mma/params.cuh"
#include "kernels/mma/stage.cuh"

namespace jax_cutlass::mma {

// A thread holds this part of its warp's accumulators.
template <class Shape>
using Accumulators = float[Shape::kTokenBlocks][Shape::kChannelBlocks][4];

// Adds the product of 16 channels and 8 tokens, over 32 bytes of k. FP8 needs compute capability 8.9.
template <class Element>
CUTLASS_DEVICE void mma_sync(float (&d)[4], const uint32_t* a, const uint32_t* b) {
  using Mma16 = std::conditional_t<std::is_same_v<Element, Float16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Mma = std::conditional_t<sizeof(Element) == 1, cute::SM89_16x8x32_F32E4M3E4M3F32_TN,
                                 std::conditional_t<sizeof(Element) == 2, Mma16, cute::SM80_16x8x8_F32TF32TF32F32_TN>>;
  Mma::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2], d[3]);
}

// A slice is a warp's fragments for 16 words along k.
template <class Element, class Shape>
struct Slice {
  uint32_t channels[Shape::kChannelBlocks][4], tokens[Shape::kTokenBlocks / 2][4];

  template <class Weights, class TokenRows>
  static CUTLASS_DEVICE Slice read(char* stage, int k) {
    Slice slice;
    CUTLASS_PRAGMA_UNROLL
    for (int c = 0; c < Shape::kChannelBlocks; ++c) {
      Weights::fragment(stage, Shape::warp_channel() + 16 * c, k, slice.channels[c]);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int t = 0; t < Shape::kTokenBlocks / 2; ++t) {
      TokenRows::two_fragments(stage + Weights::kStageBytes, Shape::warp_token() + 16 * t, k, slice.tokens[t]);
    }
    return slice;
  }

  CUTLASS_DEVICE void add_product_to(Accumulators<Shape>& accumulators) const {
    CUTLASS_PRAGMA_UNROLL
    for (int t = 0; t < Shape::kTokenBlocks; ++t) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Shape::kChannelBlocks; ++i) {
        const int c = t % 2 ? Shape::kChannelBlocks - 1 - i : i;  // Each MMA shares an operand with the one before.
        mma_sync<Element>(accumulators[t][c], channels[c], tokens[t / 2] + t % 2 * 2);
      }
    }
  }
};

template <class Shape>
class Tokens {
  static constexpr int kWords = Shape::Recipe::kWords;
  using Stage =
      StageMatrix<Shape::kTokens, Shape::kDepth * kWords, Shape::kThreads, Shape::kVector, kWords, /*kKMajor=*/true>;

 public:
  static constexpr int kStageBytes = Stage::kBytes;

  CUTLASS_DEVICE Tokens(const Params& p, const Tile& tile, int)
      : x_(static_cast<const Bits16*>(p.x)), k_(p.k * kWords), pitch_(p.x_pitch * kWords) {
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < Stage::kPasses; ++pass) {
      rows_[pass] = Stage::row(pass) < tile.rows ? source_row<Shape::kWaits>(p, tile.first_row + Stage::row(pass)) : -1;
    }
  }

  // A row that the tile lacks keeps whatever the stage held: it reaches only its own results, which nobody uses.
  CUTLASS_DEVICE void load(char* stage, int step) const {
    const int k = step * Shape::kDepth * kWords + Stage::column();
    Stage::template fill</*ReadOnce=*/false, Shape::kWaits>(stage, [&](int pass) {
      return Source{.address = x_ + k + int64_t{rows_[pass]} * pitch_, .valid = k < k_, .needed = rows_[pass] >= 0};
    });
  }

  // Reads the B operands of two MMAs: 8 tokens by 32 of k.
  CUTLASS_DEVICE static void fragment(char* stage, int token, int k, uint32_t (&b)[4]) {
    const int lane = threadIdx.x % 32;
    Stage::template read<cute::SM75_U32x4_LDSM_N>(stage, token, lane % 8, k + lane / 8 * 8, b);
  }

  // Reads the B operands of two MMAs: 16 tokens by 16 of k.
  CUTLASS_DEVICE static void two_fragments(char* stage, int token, int k, uint32_t (&b)[4]) {
    const int lane = threadIdx.x % 32;
    Stage::template read<cute::SM75_U32x4_LDSM_N>(stage, token, lane % 8 + lane / 16 * 8, k + (lane & 8), b);
  }

 private:
  const Bits16* x_;
  int k_, pitch_;
  int rows_[Stage::kPasses];
};

// Loads float weights. A stage keeps the layout that they have in global memory, and reading transposes where it must.
template <class Shape>
class Weights16 {
  static constexpr bool kKMajor = Shape::kOrder == Order::kNK;
  static constexpr int kWords = Shape::Recipe::kWords;
  using Stage =
      StageMatrix<kKMajor ? Shape::kChannels : Shape::kDepth, (kKMajor ? Shape::kDepth : Shape::kChannels) * kWords,
                  Shape::kThreads, Shape::kVector, kWords, kKMajor>;
  static_assert(Stage::kBytes % (Shape::kThreads * Shape::kVector * sizeof(Bits16)) == 0,
                "a stage's weights must divide evenly among the block's threads");
  static_assert(!kKMajor || Shape::kChannels / 2 % Stage::kRowsPerPass == 0, "a pass must stay in one half of a tile");

 public:
  static constexpr int kStageBytes = Stage::kBytes;

  CUTLASS_DEVICE Weights16(const Params& p, const Tile& tile, int) : pitch_(p.w_pitch), k_(p.k) {
    const Channel channel(p, Shape::kChannels, tile.strip, kKMajor ? Stage::row(0) : Stage::column() / kWords);
    first_ = static_cast<const Bits16*>(channel.is_up ? p.w_up : p.w) + tile.group * p.w_stride;
    first_ += kKMajor ? int64_t{channel.column} * pitch_ + Stage::column()
                      : int64_t{Stage::row(0)} * pitch_ + channel.column * kWords;
    channels_left_ = p.n - channel.column;
    if (kKMajor && Shape::kTakesTransposedLayers &&
        p.gated) {  // This thread's later passes start again from its first row, in the up half.
      up_rows_ = Shape::kChannels / 2;
      up_offset_ = static_cast<const Bits16*>(p.w_up) - static_cast<const Bits16*>(p.w) - int64_t{up_rows_} * pitch_;
    }
  }

  // Past the end of k both operands are filled with zeros, since 0 times a stray NaN would be NaN.
  CUTLASS_DEVICE void load(char* stage, int step) const {
    const int k = step * Shape::kDepth;
    const Bits16* source = first_ + (kKMajor ? k * kWords : int64_t{k} * pitch_);
    const int rows_left = kKMajor ? (k + Stage::column() / kWords < k_ ? channels_left_ : 0)
                                  : (channels_left_ > 0 ? k_ - k - Stage::row(0) : 0);
    Stage::template fill<Shape::kReadsWeightsOnce, Shape::kWaits>(stage, [&](int pass) {
      const int row = pass * Stage::kRowsPerPass;
      if (kKMajor && row >= Shape::kChannels / 2) {
        return Source{.address = source + up_offset_ + int64_t{row} * pitch_, .valid = row - up_rows_ < rows_left};
      }
      return Source{.address = source + int64_t{row} * pitch_, .valid = row < rows_left};
    });
  }

  // Reads the A operand of one MMA: 16 channels by 16 of k.
  CUTLASS_DEVICE static void fragment(char* stage, int channel, int k, uint32_t (&a)[4]) {
    const int lane = threadIdx.x % 32;
    if constexpr (kKMajor) {
      Stage::template read<cute::SM75_U32x4_LDSM_N>(stage, channel, lane % 16, k + lane / 16 * 8, a);
    } else if constexpr (kWords == 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) a[i] = Stage::read_turned(stage, k / 2 + i / 2 * 4, channel + i % 2 * 8);
    } else {
      Stage::template read<cute::SM75_U16x8_LDSM_T>(stage, k, lane % 8 + lane / 16 * 8, channel + (lane & 8), a);
    }
  }

 private:
  const Bits16* first_;
  int pitch_, k_, channels_left_, up_rows_ = 0;
  int64_t up_offset_ = 0;
};

// A stage holds the weights, then the tokens.
template <class Weights, class TokenRows>
struct OperandPair {
  static constexpr int kStageBytes = Weights::kStageBytes + TokenRows::kStageBytes;

  Weights weights;
  TokenRows tokens;

  CUTLASS_DEVICE OperandPair(const Params& p, const Tile& tile, int first_step)
      : weights(p, tile, first_step), tokens(p, tile, first_step) {}

  // Steps come in order.
  CUTLASS_DEVICE void load(char* stage, int step) { load_weights(stage, step), load_tokens(stage, step); }
  CUTLASS_DEVICE void load_weights(char* stage, int step) { weights.load(stage, step); }
  CUTLASS_DEVICE void load_tokens(char* stage, int step) { tokens.load(stage + Weights::kStageBytes, step); }
};

template <class Element, class Shape>
struct Operands16 : OperandPair<Weights16<Shape>, Tokens<Shape>> {
  using Operands16::OperandPair::OperandPair;

  static CUTLASS_DEVICE auto slice(char* stage, int k) {
    return Slice<Element, Shape>::template read<Weights16<Shape>, Tokens<Shape>>(stage, k);
  }

  // Multiplies a warp's share of a stage that has `rows` tokens.
  CUTLASS_DEVICE void multiply(char* stage, int rows, Accumulators<Shape>& accumulators) const {
    constexpr int kBlocks = Shape::kChannelBlocks, kWords = Shape::Recipe::kWords;
    CUTLASS_PRAGMA_UNROLL
    for (int offset = 0; offset < Shape::kWarpDepth * kWords; offset += 32) {
      const int k = Shape::warp_k() * kWords + offset;
      uint32_t a[2][kBlocks][4];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        this->weights.fragment(stage, Shape::warp_channel() + i / 2 * 16, k + i % 2 * 16, a[i % 2][i / 2]);
      }
      CUTLASS_PRAGMA_UNROLL
      for (int t = 0; t < Shape::kTokenBlocks; ++t) {
        if (t > 0 && t * 8 >= rows) break;
        uint32_t b[4];
        this->tokens.fragment(stage + Weights16<Shape>::kStageBytes, t * 8, k, b);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kBlocks; ++i)
          mma_sync<Element>(accumulators[t][i % kBlocks], a[i / kBlocks][i % kBlocks], b + i / kBlocks * 2);
      }
    }
  }
};

}  // namespace jax_cutlass::mma
