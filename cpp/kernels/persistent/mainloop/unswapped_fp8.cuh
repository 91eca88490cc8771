// This is the W8A8 main loop without swap-AB: the rows of `x` lie on wgmma's M side.
//
// A thread then has 4 rows of its block's tile, not 28, so their scales take few registers and few loads, and the tile
// can be 128 rows tall. In return, it is multiplied in halves of 64 rows, and needs an epilogue of its own.
#pragma once

#include "kernels/formats/channel_scales.cuh"
#include "kernels/persistent/mainloop/fp8_factors.cuh"

namespace jax_cutlass::persistent {

struct UnswappedFp8 : Fp8Factors {
  static constexpr bool kMayBeTall = false, kNeedsBFloat16 = false, kSkipsPanels = true;
  static constexpr bool kHasSpareRegisters = false, kCopiesScales = true;
  static constexpr int kHalf = 64, kAccumulatorsPerHalf = kAccumulators / 2;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kClusterSize * kHalf;
  using UpdateMma = UnswappedUpdateMma;

  // A consumer's two panels use these: the halves of a gated product, or the same scales twice.
  ChannelScales channel_scales[2];

  UnswappedFp8(const Product& product, TileLayout)
      : Fp8Factors(product),
        channel_scales{ChannelScales(product.w), ChannelScales(product.up_w(), product.first_up_channel())} {
    require(product.recipe().scaling == Scaling::kBlocks, "the unswapped kernel takes only e4m3 with scales");
  }

  // The four threads that share rows read their scales as one vector: [half][8 rows].
  static CUTLASS_DEVICE int own_quad() { return threadIdx.x % kWarpgroup / 4; }

  // This feeder leaves out the panels past the last column, since TMA fills with zeros more slowly than it loads.
  class Feeder : public Weights16::Feeder {
   public:
    CUTLASS_DEVICE Feeder(const UnswappedFp8& weights, const WideTile& tile, const IndexedRows& x, int part, int end)
        : Weights16::Feeder(weights.values, tile, x, part, end),
          panels_(min(unsigned(weights.columns - tile.first_column + kPanel - 1) / kPanel << weights.values.gated, 4)) {
    }

    CUTLASS_DEVICE int bytes(const WideTile&) const { return panels_ * kPanelBytes; }
    CUTLASS_DEVICE void load(const WideTile& tile, int step, uint8_t* stage, Barrier& barrier) const {
      Weights16::Feeder::load(tile, step, stage, barrier, panels_);
    }

   private:
    const int panels_;
  };

  // The consumers leave other warps few turns to issue, too few for one warp to load both the boxes and the scales.
  // So each copying thread has a row of each half, and the first four a panel too.
  class ScaleCopy {
   public:
    CUTLASS_DEVICE ScaleCopy(const UnswappedFp8& weights, const WideTile& tile, const IndexedRows& x, int part,
                             int first_block)
        : x_stride_(weights.x_scales.depth_stride), w_stride_(weights.w_scales[0].depth_stride) {
      static_assert(32 * kCopyWarps == kHalf);
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int line = half * kHalf + threadIdx.x;
        const int row = line < tile.own_rows() ? x.source(tile.own_first_row() + line) : 0;
        x_[half] = weights.x_scales.of_row(x.holds(row) ? row : 0, 0) + int64_t{first_block} * x_stride_;
      }
      w_ = weights.panel_scales(tile, threadIdx.x % 4, part);
    }

    CUTLASS_DEVICE void copy_next(SharedStorage& shared, int slot) {
      const int line = line_;
      const uint32_t own = ptx::shared_address(&shared.row_scales[slot][line / 16 * 8 + line % 8]) + line / 8 % 2 * 4;
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        ptx::copy_word_async(own + 8 * half, x_[half], true);
        x_[half] += x_stride_;
      }
      if (line < 4) ptx::copy_word_async(ptx::shared_address(&shared.panel_scales[slot][line]), w_, true);
      w_ += w_stride_;
    }

   private:
    const int line_ = ptx::opaque(threadIdx.x);  // ptxas would spill a register to read it again at each step.
    const float *x_[2], *w_;
    const int x_stride_, w_stride_;
  };

  // A consumer has two panels, and one or both halves of the rows.
  struct Share {
    int first_panel, first_half, halves;

    // Where the columns end within two panels, the consumers take a half each, so that they still hide each other.
    CUTLASS_DEVICE Share(const WideTile& tile, int consumer, int columns, bool gated) {
      const bool is_tall = tile.height() > kHalf, by_rows = is_tall && panel_column(tile, 2, gated) >= columns;
      first_panel = by_rows ? 0 : 2 * consumer, first_half = by_rows ? consumer : 0, halves = 1 + (is_tall && !by_rows);
    }
  };

  // The accumulators are [half][panel][8 columns][row][column]. With two halves, the last stage is held for the
  // epilogue.
  template <class Element>
  CUTLASS_DEVICE void multiply(const WideTile& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators) const {
    const Share share(tile, consumer, columns, values.gated);
    if (share.halves == 2 && channel_scales[0] && x_scales.depth_stride == 0) {
      const OwnChannels channels(*this, tile, share);  // This loop alone has registers to keep them.
      loop<2, 2, true>(tile.steps(), share, stages, accumulators);
      return channels.scale(accumulators);
    }
    if (share.halves == 2) {
      loop<2, 2>(tile.steps(), share, stages, accumulators);
    } else if (panel_column(tile, share.first_panel + 1, values.gated) >= columns) {
      loop<1, 1>(tile.steps(), share, stages, accumulators);
    } else {
      loop<1, 2>(tile.steps(), share, stages, accumulators);
    }
    if (channel_scales[0]) OwnChannels(*this, tile, share).scale(accumulators);
  }

 private:
  // A lane loads two of each panel's channel scales, and each then collects those of its own columns, for both halves.
  class OwnChannels {
   public:
    CUTLASS_DEVICE OwnChannels(const UnswappedFp8& weights, const WideTile& tile, const Share& share) {
      for (int panel : {0, 1}) {
        const int first = panel_column(tile, share.first_panel + panel, weights.values.gated) + 2 * lane();
        for (int j : {0, 1}) loaded_[panel][j] = __ldg(weights.channel_scales[panel].find(tile.group, first + j));
      }
    }

    CUTLASS_DEVICE void scale(Accumulators& accumulators) const {
      constexpr int kCount = kAccumulatorsPerHalf / 2;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kAccumulatorsPerHalf; i += 4) {
        for (int j : {0, 1}) {
          const float scale = __shfl_sync(kAllLanes, loaded_[i / kCount][j], i % kCount + lane() % 4);
          for (int own : {0, 2, kAccumulatorsPerHalf, kAccumulatorsPerHalf + 2}) accumulators[i + own + j] *= scale;
        }
      }
    }

   private:
    float loaded_[2][2];
  };

  // The consumers ping-pong: one's wgmmas last about as long as the other's scaling of a half. So nothing else may come
  // between the end of a consumer's wgmmas and the start of its next, and all the rest is done while they are in
  // flight.
  //
  // `kInPairs` is for scales that do not change along k. The half that ends a step then starts the next, and its
  // accumulators leave the tensor cores' narrow accumulators after both, which halves the scaling.
  template <int kHalves, int kPanels, bool kInPairs = false>
  CUTLASS_DEVICE void loop(int steps, const Share& share, StageReader& stages, Accumulators& accumulators) const {
    using E4m3 = cutlass::float_e4m3_t;
    using Shape = cute::Shape<cute::Int<kHalf>, cute::Int<kPanels * kPanel>, cute::Int<2 * kSlice>>;
    using Mma = decltype(cute::SM90::GMMA::ss_op_selector<E4m3, E4m3, float, Shape>());
    using Operand = OperandDescriptor<true>;
    constexpr int kFresh = kPanels * kAccumulatorsPerHalf / 2;

    float fresh[kFresh] = {}, scales[kHalves][4];
    uint64_t rows, columns;
    auto wait_for_stage = [&] {
      const uint32_t stage = ptx::shared_address(stages.wait());
      rows = Operand::at(stage + WideTile::kRowOperandOffset + share.first_half * kPanelBytes, 0);
      columns = Operand::at(stage + share.first_panel * kPanelBytes, 0);
    };
    // `start` issues one half's wgmmas into `fresh`, and `finish` scales those and promotes them to the accumulators.
    auto start = [&](int half, bool goes_on = false) {
      pin<kFresh>(fresh);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int slice = 0; slice < kSlicesPerStep; ++slice) {
        wgmma<Mma, kPanels * kPanel>(fresh, goes_on || slice > 0,
                                     Operand::moved(rows, half * kPanelBytes + 2 * kSlice * slice),
                                     Operand::moved(columns, 2 * kSlice * slice));
      }
      cute::warpgroup_commit_batch();
    };
    auto read_scales = [&] {
      const int slot = (stages.count - 1) % kStages;
      const float2* of_rows = reinterpret_cast<const float2*>(&stages.shared.row_scales[slot][own_quad()]);
      const float2 read = reinterpret_cast<const float2*>(stages.shared.panel_scales[slot])[share.first_panel / 2];
      const float2 w = kInPairs ? float2{1, 1} : float2{w_scales[0].value(read.x), w_scales[0].value(read.y)};
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const float2 x = of_rows[kHalves == 1 ? share.first_half : half];
        scales[half][0] = x.x * w.x, scales[half][1] = x.y * w.x, scales[half][2] = x.x * w.y,
        scales[half][3] = x.y * w.y;
        pin<kInPairs ? 2 : 4>(scales[half]);
      }
    };
    auto finish = [&](int half) {
      cute::warpgroup_wait<0>();
      pin<kFresh>(fresh);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kFresh; ++i) {
        float& sum = accumulators[half * kAccumulatorsPerHalf + i];
        sum = fmaf(fresh[i], scales[half][(kInPairs ? 0 : i / (kAccumulatorsPerHalf / 2) * 2) + i / 2 % 2], sum);
      }
    };

    wait_for_stage();
    start(0);
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulators) sum = 0;
    if constexpr (kInPairs) {
      const auto take_step = [&](int half) {
        wait_for_stage();
        start(half, true);
        cute::warpgroup_wait<1>();
        stages.release(1);
        finish(half);
        start(1 - half);
      };
      read_scales();
      finish(0);
      start(1);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pairs = (steps - 1) / 2; pairs > 0; --pairs) {
        take_step(1);
        stages.release_held();
        take_step(0);
      }
      stages.release_held();
      if (steps % 2 == 0) {
        take_step(1);
        finish(0);
      } else {
        finish(1);
      }
      stages.hold();
    } else {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int step = 1;; ++step) {
        read_scales();
        if constexpr (kHalves == 2) {
          finish(0);
          start(1);
        }
        if (step == steps) break;
        if (step == 2) stages.release_held();
        wait_for_stage();
        finish(kHalves - 1);
        start(0);
        stages.release(1);
      }
      stages.release_held();
      finish(kHalves - 1);
      kHalves == 2 ? stages.hold() : stages.release();
    }
  }
};

}  // namespace jax_cutlass::persistent
