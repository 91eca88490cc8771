// These are the quantized recipes' operands for `mma.sync`. Their values become 16-bit fragments exactly, unless
// `Element` is FP8 itself, and the scales multiply float32 accumulators over short runs of k. So nothing is rounded,
// and Ampere can run it.
//
// In `fragments`, tokens, channels and k count from the start of the warp's share.
#pragma once

#include "kernels/formats/fp4.cuh"
#include "kernels/formats/int4.cuh"
#include "kernels/mma/compressed_weights.cuh"
#include "kernels/mma/operands.cuh"
#include "kernels/mma/scaled_stage.cuh"

namespace jax_cutlass::mma {

// A run's fragments have a word for every 16 bytes of a token's k, or for every 8 bytes of a pair of channels' k.
template <int kWords>
struct Scaled {
  uint32_t words[kWords];
  float2 scales;  // These belong to this lane's two tokens or channels.
};

template <class T>
CUTLASS_DEVICE T read(const char* shared) {
  return *reinterpret_cast<const T*>(shared);
}

CUTLASS_DEVICE void read_matrices(const char* shared, uint32_t* to) {
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(shared), to[0], to[1], to[2], to[3]);
}

// ldmatrix gives a lane 4 adjacent bytes of each 16, where the MMA expects two pairs that are 8 apart. Any order of k
// will do if the tokens follow it.
template <class Element, class Shape>
class WeightsFp8 {
  using Layout = SwizzledRows<Shape::kDepth, 16>;
  using Values = WeightStream<Shape, 1, Layout>;
  using Scales = ScaleStream<Shape, Shape::kChannels / 16>;

 public:
  static constexpr int kStageBytes = Values::kBytes + Scales::kBytes;

  CUTLASS_DEVICE WeightsFp8(const Params& p, const Tile& tile, int first_step)
      : values_(p, tile, first_step),
        scales_(p, first_step, first_scale(p, tile), p.fp8_scales[0].depth_stride),
        blocks_(p.fp8_scales[0]) {
    const int lane = threadIdx.x % 32;
    own_values_ = ptx::opaque(Layout::offset(Shape::warp_channel() + lane % 16, Shape::warp_k() + lane / 16 * 16));
    own_scales_ = ptx::opaque(Values::kBytes + Scales::offset(Shape::warp_channel() / 16, Shape::warp_k()));
  }

  CUTLASS_DEVICE void load(char* stage, int) {
    values_.load_next(stage);
    scales_.load_next(stage + Values::kBytes);
  }

  template <int kRun>
  CUTLASS_DEVICE auto fragments(const char* stage, int channel, int k) const {
    Scaled<kRun * sizeof(Element) / 8> a;
    CUTLASS_PRAGMA_UNROLL
    for (int offset = 0; offset < kRun; offset += 32) {
      const char* source = stage + Layout::moved(own_values_, channel, k + offset);
      if constexpr (sizeof(Element) == 1) {
        read_matrices(source, a.words + offset / 8);
      } else {
        uint32_t bytes[4];
        read_matrices(source, bytes);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) a.words[offset / 4 + i] = widen_fp8<Element>(bytes[i / 4 * 2 + i % 2], i / 2 % 2);
      }
    }
    a.scales.x = a.scales.y = blocks_.value(read<float>(stage + own_scales_ + Scales::offset(channel / 16, k)));
    return a;
  }

 private:
  static CUTLASS_DEVICE const float* first_scale(const Params& p, const Tile& tile) {
    const Channel channel(p, Shape::kChannels, tile.strip, 16 * Scales::row());
    return channel.column < p.n ? p.fp8_scales[channel.is_up].of_row(channel.column, tile.group) : nullptr;
  }

  Values values_;
  Scales scales_;
  const BlockScales& blocks_;
  uint32_t own_values_, own_scales_;
};

// A stage has a slot of scales and one of zero points for each unit. If groups are multiples of 128 long, it fills only
// every fourth.
template <class Element, class Shape, class Codec>
class NibbleWeights {
  static_assert(NibbleCodec<Codec, Element>);
  static constexpr int kUnits = Shape::kDepth / kUnitDepth, kSlots = Shape::kChannels / kUnitChannels * kUnits;
  static constexpr int kScaleSlotBytes = 4 * kUnitChannels, kUnitsPerLongGroup = 128 / kUnitDepth;
  using Values = WeightStream<Shape, kUnitChannels, SwizzledRows<kUnits * kUnitBytes, 128>>;
  static constexpr int kScaleOffset = Values::kBytes, kZeroOffset = kScaleOffset + kSlots * kScaleSlotBytes;
  static_assert(Shape::kThreads >= 4 * kSlots, "4-bit weights need a thread for each 16 bytes of scales");

 public:
  static constexpr int kStageBytes = kZeroOffset + kSlots * kUnitChannels;

  CUTLASS_DEVICE NibbleWeights(const Params& p, const Tile& tile, int first_step)
      : values_(p, tile, first_step), nibbles_(p.nibbles) {
    const auto& format = nibbles_.format;
    // A slot's four threads copy 16 bytes of its scales each, and the first of them its zero points too.
    const int slot = threadIdx.x / 4, part = threadIdx.x % 4;
    const Channel channel(p, Shape::kChannels, tile.strip, slot / kUnits * kUnitChannels);
    const int64_t first = tile.group * nibbles_.group_stride + int64_t{channel.column / kUnitChannels} * nibbles_.pitch;
    scales_ = ptx::offset_now(nibbles_.scales[channel.is_up] + first * format.bytes, 16, part);
    zero_points_ = ptx::offset_now(nibbles_.zero_points[channel.is_up] + first, 0, 0);
    const bool used = slot < kSlots && channel.column < p.n && (has_short_runs() || slot % kUnitsPerLongGroup == 0);
    copies_ = ptx::opaque(used && part < format.bytes ? 1 + (part == 0 && format.has_zero_points) : 0);

    const int own = Shape::warp_channel() / kUnitChannels * kUnits + Shape::warp_k() / kUnitDepth;
    const int own_slot = has_short_runs() ? own : own / kUnitsPerLongGroup * kUnitsPerLongGroup;
    own_values_ = ptx::opaque(own * kUnitBytes + threadIdx.x % 32 * 8);
    own_scales_ = ptx::opaque(kScaleOffset + own_slot * kScaleSlotBytes + NibbleScales::own_pair() * format.bytes);
    own_zero_points_ = ptx::opaque(kZeroOffset + own_slot * kUnitChannels + NibbleScales::own_pair());
  }

  CUTLASS_DEVICE void load(char* stage, int step) {
    values_.load_next(stage);
    if (copies_ == 0) return;
    const int first = nibbles_.format.group_of(step * kUnits + threadIdx.x / 4 % kUnits) * kUnitChannels;
    const uint32_t address = ptx::shared_address(stage);
    ptx::copy_async(address + kScaleOffset + 16 * threadIdx.x, scales_ + uint32_t(first * nibbles_.format.bytes),
                    first < nibbles_.pitch);
    if (copies_ == 2)
      ptx::copy_async(address + kZeroOffset + 4 * threadIdx.x, zero_points_ + uint32_t(first), first < nibbles_.pitch);
  }

  CUTLASS_DEVICE bool has_short_runs() const {
    return Codec::kUnitIsGroup || nibbles_.format.units_per_group % kUnitsPerLongGroup;
  }

  template <int kRun>
  CUTLASS_DEVICE Scaled<kRun / 4> fragments(const char* stage, int channel, int k) const {
    const int first = channel / kUnitChannels * kUnits, unit = first + k / kUnitDepth;
    const int slot = kRun == kUnitDepth ? unit : first + k / 128 * kUnitsPerLongGroup;
    const typename Codec::template Group<Element> group(nibbles_.format, stage + own_scales_ + slot * kScaleSlotBytes,
                                                        stage + own_zero_points_ + slot * kUnitChannels);
    Scaled<kRun / 4> a;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRun / kUnitDepth; ++i) {
      const auto words = read<uint2>(stage + own_values_ + (unit + i) * kUnitBytes);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) a.words[8 * i + j] = as_word(group.centred(j < 4 ? words.x : words.y, j));
    }
    a.scales = group.scales;
    return a;
  }

 private:
  Values values_;
  const Params::Nibbles& nibbles_;
  const char *scales_, *zero_points_;
  uint32_t copies_, own_values_, own_scales_, own_zero_points_;
};

// With `kInFours`, k is in the order of `WeightsFp8`.
template <class Shape, bool kInFours>
class Tokens16 {
  using Layout = SwizzledRows<2 * Shape::kDepth, kInFours ? 32 : 16>;
  using Values = TokenStream<Shape, 2, Layout>;

 public:
  static constexpr int kStageBytes = Values::kBytes;
  static constexpr bool kIsScaled = false;

  CUTLASS_DEVICE Tokens16(const Params& p, const Tile& tile, int first_step) : values_(p, tile, first_step) {
    const int lane = threadIdx.x % 32;
    own_ = ptx::opaque(Layout::offset(Shape::warp_token() + (kInFours ? lane / 4 : lane % 8),
                                      2 * Shape::warp_k() + (kInFours ? lane % 4 * 8 : lane / 8 * 16)));
  }

  CUTLASS_DEVICE void load(char* stage, int) { values_.load_next(stage); }

  template <int kRun>
  CUTLASS_DEVICE Scaled<kRun / 8> fragments(const char* stage, int token, int k) const {
    Scaled<kRun / 8> b;
    CUTLASS_PRAGMA_UNROLL
    for (int offset = 0; offset < kRun; offset += kInFours ? 16 : 32) {
      const char* source = stage + Layout::moved(own_, token, 2 * (k + offset));
      if constexpr (kInFours) {
        const auto two = read<uint2>(source);
        b.words[offset / 8] = two.x, b.words[offset / 8 + 1] = two.y;
      } else {
        read_matrices(source, b.words + offset / 8);
      }
    }
    return b;
  }

 private:
  Values values_;
  uint32_t own_;
};

template <class Element, class Shape>
class TokensFp8 {
  using Layout = SwizzledRows<Shape::kDepth, 16>;
  using Values = TokenStream<Shape, 1, Layout>;
  using Scales = ScaleStream<Shape, Shape::kTokens>;

 public:
  static constexpr int kStageBytes = Values::kBytes + Scales::kBytes;
  static constexpr bool kIsScaled = true;

  CUTLASS_DEVICE TokensFp8(const Params& p, const Tile& tile, int first_step)
      : values_(p, tile, first_step), scales_(p, first_step, first_scale(p, tile), p.x_scales.depth_stride) {
    const int lane = threadIdx.x % 32;
    own_values_ = ptx::opaque(Layout::offset(Shape::warp_token() + lane % 8, Shape::warp_k() + lane / 8 * 16));
    own_scales_ = ptx::opaque(Values::kBytes + Scales::offset(Shape::warp_token() + lane % 4 * 2, Shape::warp_k()));
  }

  CUTLASS_DEVICE void load(char* stage, int) {
    values_.load_next(stage);
    scales_.load_next(stage + Values::kBytes);
  }

  template <int kRun>
  CUTLASS_DEVICE auto fragments(const char* stage, int token, int k) const {
    static_assert(kRun == 64);
    Scaled<kRun * sizeof(Element) / 16> b;
    read_matrices(stage + Layout::moved(own_values_, token, k), b.words);
    if constexpr (sizeof(Element) == 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 7; i >= 0; --i) b.words[i] = widen_fp8<Element>(b.words[i / 2], i % 2);
    }
    b.scales = read<float2>(stage + own_scales_ + Scales::offset(token, k));
    return b;
  }

 private:
  static CUTLASS_DEVICE const float* first_scale(const Params& p, const Tile& tile) {
    const int row = Scales::row() < tile.rows ? source_row<Shape::kWaits>(p, tile.first_row + Scales::row()) : -1;
    return row >= 0 ? p.x_scales.of_row(row, 0) : nullptr;
  }

  Values values_;
  Scales scales_;
  uint32_t own_values_, own_scales_;
};

// `Element` is what the MMA multiplies.
template <class Element, class Shape, class Weights, class TokenRows>
class ScaledOperands : public OperandPair<Weights, TokenRows> {
  static_assert(Shape::kWarpDepth % 64 == 0, "each warp needs a multiple of 64 of a quantized stage's depth");

 public:
  using OperandPair<Weights, TokenRows>::OperandPair;

  // Each count of token blocks has its own code, since a branch between MMAs would expose their latency.
  template <int kBlocks = Shape::kTokenBlocks>
  CUTLASS_DEVICE void multiply(const char* stage, int rows, Accumulators<Shape>& accumulators) const {
    if constexpr (constexpr int kFewer = kBlocks - Shape::kTokenBlockStep; kFewer > 0) {
      if (rows <= 8 * kFewer) return multiply<kFewer>(stage, rows, accumulators);
    }
    if constexpr (BlockCodec<typename Shape::Recipe::Codec>) {
      multiply_blocks<kBlocks>(stage, accumulators);
    } else {
      if constexpr (Shape::Recipe::kScaling == Scaling::kGroups) {
        if (this->weights.has_short_runs()) return multiply_runs<32, kBlocks>(stage, accumulators);
      }
      multiply_runs<64, kBlocks>(stage, accumulators);
    }
  }

 private:
  // Compressed weights come with their scales applied, so their products go straight into the accumulators.
  template <int kBlocks>
  CUTLASS_DEVICE void multiply_blocks(const char* stage, Accumulators<Shape>& accumulators) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int k = 0; k < Shape::kWarpDepth; k += kCompressedDepth) {
      uint32_t a[Shape::kChannelBlocks][kCompressedDepth / 4];
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Shape::kChannelBlocks; ++c) this->weights.decode(stage, 16 * c, k, a[c]);
      CUTLASS_PRAGMA_UNROLL
      for (int t = 0; t < kBlocks; ++t) {
        const auto b = this->tokens.template fragments<kCompressedDepth>(stage + Weights::kStageBytes, t * 8, k);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kCompressedDepth / 16 * Shape::kChannelBlocks; ++i) {
          const int slice = i / Shape::kChannelBlocks, c = i % Shape::kChannelBlocks;
          mma_sync<Element>(accumulators[t][c], a[c] + 4 * slice, b.words + 2 * slice);
        }
      }
    }
  }

  template <int kRun, int kBlocks>
  CUTLASS_DEVICE void multiply_runs(const char* stage, Accumulators<Shape>& accumulators) const {
    // The two limits keep ptxas from starting so many runs at once that it spills.
#pragma unroll(kBlocks > 2 || kRun == 32 ? 1 : 2)
    for (int k = 0; k < Shape::kWarpDepth; k += kRun) {
      __syncwarp();
      Scaled<kRun * sizeof(Element) / 8> a[Shape::kChannelBlocks];
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < Shape::kChannelBlocks; ++c) a[c] = this->weights.template fragments<kRun>(stage, 16 * c, k);
      CUTLASS_PRAGMA_UNROLL
      for (int t = 0; t < kBlocks; ++t) {
        const auto b = this->tokens.template fragments<kRun>(stage + Weights::kStageBytes, t * 8, k);
        CUTLASS_PRAGMA_UNROLL
        for (int c = 0; c < Shape::kChannelBlocks; ++c) {
          float run[4] = {};
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kRun * sizeof(Element) / 32; ++i)
            mma_sync<Element>(run, a[c].words + 4 * i, b.words + 2 * i);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 4; ++i) {
            if constexpr (TokenRows::kIsScaled) run[i] *= i % 2 ? b.scales.y : b.scales.x;
            accumulators[t][c][i] = fmaf(run[i], i / 2 ? a[c].scales.y : a[c].scales.x, accumulators[t][c][i]);
          }
        }
      }
    }
  }
};

// Puts a recipe's operands together: its scaling picks the weights' loader, and x's width picks the tokens'.
template <class Element, class Shape>
auto operands_type() {
  using R = typename Shape::Recipe;
  if constexpr (BlockCodec<typename R::Codec>) {
    return std::type_identity<ScaledOperands<Element, Shape, CompressedWeights<Shape>, Tokens16<Shape, false>>>{};
  } else if constexpr (R::kIsQuantized) {
    // Without FP8 tensor cores, FP8 is widened to float16, which is exact.
    using Native = typename R::template Mma<Element>;
    using Mma = std::conditional_t<sizeof(Native) == 1 && !Shape::kHasFp8Mma, Float16, Native>;
    constexpr bool kIsPacked = R::kScaling == Scaling::kGroups;
    using Weights = std::conditional_t<kIsPacked, NibbleWeights<Mma, Shape, typename R::Codec>, WeightsFp8<Mma, Shape>>;
    using TokenRows = std::conditional_t<R::kXBytes == 1, TokensFp8<Mma, Shape>, Tokens16<Shape, !kIsPacked>>;
    return std::type_identity<ScaledOperands<Mma, Shape, Weights, TokenRows>>{};
  } else {
    return std::type_identity<Operands16<Element, Shape>>{};
  }
}

template <class Element, class Shape>
using OperandsOf = typename decltype(operands_type<Element, Shape>())::type;

}  // namespace jax_cutlass::mma
