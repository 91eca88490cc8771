// This is the wgmma streamer's main loop for packed weights, in which wgmma takes the dequantized weights from
// registers.
#pragma once

#include "kernels/formats/block_loop.cuh"
#include "kernels/formats/nibble_loop.cuh"
#include "kernels/formats/nibble_maps.h"
#include "kernels/formats/nibbles.cuh"
#include "kernels/streamer/wgmma/jobs.cuh"
#include "kernels/streamer/wgmma/tokens.cuh"

namespace jax_cutlass::streamer {

template <class Shape>
struct StreamedNibbles {
  using R = typename Shape::Recipe;
  using Codec = typename R::Codec;
  using Tokens = TokenLoader<Shape, R::kXBytes>;
  static constexpr int kUnits = Shape::kDepth / kUnitDepth, kStrips = Shape::kChannels / kUnitChannels;
  static constexpr int kRunUnits = cute::min(kUnits, 4), kRuns = kUnits / kRunUnits;  // See `scale_accumulators`.
  // A box has at most 256 columns, so the values of a stage may come in several, one after another.
  static constexpr int kUnitPitch = R::kPlanes * kUnitBytes, kBoxUnits = cute::min(kUnits, 8 / R::kPlanes),
                       kBoxBytes = kStrips * kBoxUnits * kUnitPitch;
  // After the values there is room for the widest scale, and a zero point, for every group that a stage can have.
  static constexpr int kGroupUnits = kFixedGroupUnits<Codec>, kMostGroups = kUnits / cute::max(kGroupUnits, 1);
  static constexpr int kValueBytes = kStrips * kUnits * kUnitPitch, kScales = kStrips * kMostGroups * kUnitChannels;
  static constexpr int kScaleOffset = Tokens::kBytes + kValueBytes,
                       kZeroOffset = kScaleOffset + Codec::kMostScaleBytes * kScales;
  static constexpr int kStageBytes =
      ceil_div(kZeroOffset + (kGroupUnits ? 0 : kScales), kStageAlignment) * kStageAlignment;
  // Half of a stage's zero points must fill a multiple of 128 bytes, for TMA.
  static constexpr int kFewestGroups = cute::max(128 / cute::gcd(128, Shape::kChannels / 2), kRuns);
  static_assert(kUnits % kFewestGroups == 0, "the stage is too shallow for so many channels");

  sm90::NibbleMaps halves[2];
  int groups;       // A stage gets the scales of so many groups.
  int scale_count;  // A stage holds so many scales.
  bool may_scale_sums;

  // Tells whether no group ends inside a run.
  static bool has_long_groups(const NibbleScales& format) { return format.units_per_group % kRunUnits == 0; }

  StreamedNibbles(const Product& product, const Params& p)
      : groups(!kGroupUnits && has_long_groups(p.nibbles.format) ? kFewestGroups : kMostGroups),
        scale_count(kScales / kMostGroups * groups),
        may_scale_sums(has_long_groups(p.nibbles.format) && !product.scales_weights) {
    sm90::describe_nibbles(halves, product.w, product.w_up, product.has_joined_halves(), p.n,
                           {.strips = kStrips >> p.gated, .units = kBoxUnits, .groups = groups});
  }

  CUTLASS_DEVICE void prefetch(const Params& p) const {
    for (int half = 0; half <= p.gated; ++half) {
      cute::prefetch_tma_descriptor(&halves[half].values);
      cute::prefetch_tma_descriptor(&halves[half].scales);
    }
  }

  CUTLASS_DEVICE int box_bytes(const Params& p) const {
    return kValueBytes + scale_count * (p.nibbles.format.bytes + p.nibbles.format.has_zero_points);
  }

  CUTLASS_DEVICE void load_boxes(const Params& p, const Tile& tile, int step, uint8_t* stage, Barrier& barrier) const {
    const NibbleScales& format = p.nibbles.format;
    const int strip = tile.strip * (kStrips >> p.gated);
    const int group = kGroupUnits ? step * kMostGroups : format.group_of(step * kUnits);
    const sm90::Corner scales{group * kUnitChannels, strip, tile.group};
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half > p.gated) break;
      const sm90::NibbleMaps& maps = halves[half];
      const int before = half * (scale_count >> 1);
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < kUnits / kBoxUnits; ++box) {
        const sm90::Corner values{(step * kUnits + box * kBoxUnits) * R::kPlanes * sm90::kUnitColumns, strip,
                                  tile.group};
        sm90::tma_load_once(maps.values, values, stage + Tokens::kBytes + box * kBoxBytes + half * kBoxBytes / 2,
                            barrier);
      }
      sm90::tma_load(maps.scales, scales, stage + kScaleOffset + before * format.bytes, barrier);
      if (!kGroupUnits && format.has_zero_points) {
        sm90::tma_load(maps.zero_points, scales, stage + kZeroOffset + before, barrier);
      }
    }
  }

  static constexpr bool kCopiesScales = false;
  struct ScaleCopy {
    CUTLASS_DEVICE ScaleCopy(const mma::Params&, const Tile&, int) {}
    CUTLASS_DEVICE void copy_next(uint32_t) {}
  };

  template <class Element, class Ring>
  CUTLASS_DEVICE void multiply(const Params& p, const Job& job, Ring& ring, float* accumulators) const {
    if (job.begin == job.end) return;
    const NibbleScales& format = p.nibbles.format;
    const Layout layout(kGroupUnits ? kMostGroups : groups, p.overflow, job.tile.group);
    const auto with_fine_height = [&](auto function) { with_height<Shape::kHeights>(job.tile, function); };
    const auto with_coarse_height = [&](auto function) {
      with_height<(Shape::kTokens >= 64 ? 4 : 1)>(job.tile, function);
    };
    if constexpr (!kGroupUnits && Shape::kAccumulators <= 16) {
      if (may_scale_sums) {
        return with_fine_height([&]<int kHeight>() {
          scale_accumulators<typename R::template Mma<Element>, kHeight>(format, layout, job, ring, accumulators);
        });
      }
    } else {
      static_assert(kGroupUnits || kRuns == 1, "the loop must see a stage's groups as the loader does");
    }
    OverlappedStages<Ring> stages{ring};
    if constexpr (BlockCodec<Codec>) {
      with_fine_height([&]<int kHeight>() __attribute__((always_inline)) {
        sm90::BlockLoop<R, Layout>(layout).template run<kHeight>(stages, job.end - job.begin, accumulators);
      });
    } else {
      sm90::NibbleLoop<R, Element, Layout, OverlappedStages<Ring>>(format, layout, stages, job.begin,
                                                                   job.end - job.begin)
          .run(accumulators, with_fine_height, with_coarse_height);
    }
  }

 protected:
  // This is a `NibbleLayout`. A warp's two strips are in different halves, so that it has a gate and its up half.
  class Layout {
    static constexpr int kApart = Shape::kThreads / 32;

   public:
    static constexpr int kUnits = StreamedNibbles::kUnits, kStrips = Shape::kWarpStrips,
                         kAccumulatorsPerStrip = Shape::kTokens / 2;
    static constexpr int kBatch = Shape::kBatch,
                         kMostBuffers = Shape::kResidentBlocks > 1 && Shape::kAccumulators > 16 ? 2 : 4;
    static constexpr int kBuffers = cute::min(kMostBuffers, (kUnits * kStrips) / kBatch);
    static constexpr int kScaleOffset = StreamedNibbles::kScaleOffset, kZeroOffset = StreamedNibbles::kZeroOffset;
    static constexpr int kCheckedBytes = sm90::kPanel * kStrips * kUnits * Codec::kPlainScaleBytes;

    CUTLASS_DEVICE Layout(int groups, const OverflowLists& overflow, int group)
        : pitch_(groups * kUnitChannels), group_(group), overflow_(overflow) {
      const int first = threadIdx.x / 32;
      values_ = ptx::opaque(Tokens::kBytes + first * kBoxUnits * kUnitPitch + 8 * lane());
      pair_ = ptx::opaque(first * pitch_ + NibbleScales::own_pair());
    }

    CUTLASS_DEVICE int values(int strip) const { return values_ + strip * kApart * kBoxUnits * kUnitPitch; }
    static CUTLASS_DEVICE int unit(int unit) { return unit / kBoxUnits * kBoxBytes + unit % kBoxUnits * kUnitPitch; }
    CUTLASS_DEVICE OverflowList overflow(int strip) const {
      return overflow_.of(threadIdx.x / 32 + strip * kApart >= StreamedNibbles::kStrips / 2, group_);
    }
    CUTLASS_DEVICE int pair(int strip) const { return pair_ + strip * kApart * pitch_; }
    CUTLASS_DEVICE int checked() const {
      constexpr int kPanelBytes = kCheckedBytes / kStrips, kLanes = 32 / kStrips;
      const int panel = threadIdx.x / sm90::kWarpgroup + lane() / kLanes * (Shape::kThreads / sm90::kWarpgroup);
      return kScaleOffset + panel * kPanelBytes + lane() % kLanes * (kCheckedBytes / 32);
    }

    static CUTLASS_DEVICE uint64_t rows(const uint8_t* stage, int slice) {
      using Operand = sm90::OperandDescriptor<true>;
      const int bytes = 2 * slice * sm90::kSlice;
      return Operand::moved(Operand::at(ptx::shared_address(stage), 0),
                            bytes / kLineBytes * Tokens::kPanelBytes + bytes % kLineBytes);
    }

   private:
    int values_, pair_, pitch_, group_;
    const OverflowLists& overflow_;
  };

  // A tile multiplies only about as many rows as it has, so that a tall one also suits a group that turns out small.
  template <int kHeights, int kIndex = 1, class Function>
  static CUTLASS_DEVICE void with_height(const Tile& tile, Function function) {
    constexpr int kHeight = Shape::kTokens / kHeights * kIndex;
    if constexpr (kIndex < kHeights) {
      if (tile.rows > kHeight) return with_height<kHeights, kIndex + 1>(tile, function);
    }
    function.template operator()<kHeight>();
  }

  // With few tokens and long groups there are fewer accumulators to scale than weights. So this loop multiplies each
  // run of units unscaled, and scales its accumulators.
  template <class Element, int kHeight, class Ring>
  static CUTLASS_DEVICE void scale_accumulators(const NibbleScales& format, const Layout& layout, const Job& job,
                                                Ring& ring, float* accumulators) {
    float fresh[kHeight / 2] = {};
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = job.begin; step < job.end; ++step) {
      const uint8_t* stage = ring.wait();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRuns * Layout::kStrips; ++i) {
        const int first = i % kRuns * kRunUnits, strip = i / kRuns;
        const int slot = first == 0 ? 0 : format.group_of(step * kUnits + first) - format.group_of(step * kUnits);
        const int pair = layout.pair(strip) + slot * kUnitChannels;
        const typename Codec::template Group<Element> group(format, stage + kScaleOffset + pair * format.bytes,
                                                            stage + kZeroOffset + pair);
        multiply_run<Element, kHeight>(stage, layout.values(strip), first, fresh,
                                       [&](uint32_t word, int j) { return group.centred(word, j); });
        float* own = accumulators + strip * Layout::kAccumulatorsPerStrip;
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kHeight / 2; ++j)
          own[j] = fmaf(fresh[j], j / 2 % 2 ? group.scales.y : group.scales.x, own[j]);
      }
      ring.release();
    }
  }

  // Sets `accumulators`. Each unit is multiplied while the next is dequantized.
  template <class Element, int kHeight, class Weights>
  static CUTLASS_DEVICE void multiply_run(const uint8_t* stage, int values, int first, float* accumulators,
                                          Weights weights) {
    uint2 words[kRunUnits];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRunUnits; ++i)
      words[i] = *reinterpret_cast<const uint2*>(stage + values + (first + i) * kUnitBytes);
    sm90::UnitFragments fragments[kRunUnits];
    sm90::pin<kHeight / 2>(accumulators);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRunUnits; ++i) {
      sm90::to_fragments(weights, words[i], fragments[i]);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        sm90::multiply_slice<Element, kHeight>(accumulators, i + half > 0, fragments[i][half],
                                               Layout::rows(stage, 2 * (first + i) + half));
      }
      cute::warpgroup_commit_batch();
    }
    cute::warpgroup_wait<0>();
    sm90::pin<kHeight / 2>(accumulators);
  }
};

}  // namespace jax_cutlass::streamer
