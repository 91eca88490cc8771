// This is the wgmma streamer's W8A8 main loop. wgmma reads both operands where TMA leaves them. A stage is one block of
// scales deep, and its accumulators are scaled and promoted to float32.
#pragma once

#include "kernels/arch/wgmma.cuh"
#include "kernels/streamer/wgmma/jobs.cuh"
#include "kernels/streamer/wgmma/tokens.cuh"

namespace jax_cutlass::streamer {

template <class Shape>
struct StreamedFp8 {
  using Tokens = TokenLoader<Shape, Shape::Recipe::kXBytes>;
  static constexpr int kHalf = Shape::kChannels / 2, kValueBytes = Shape::kChannels * kLineBytes;
  // A stage has each token's scale, then one for each segment of the channels. No segment crosses a half or a block.
  static constexpr int kSegments = cute::max(2, Shape::kChannels / sm90::kPanel),
                       kSegment = Shape::kChannels / kSegments;
  static constexpr int kScaleOffset = Tokens::kBytes + kValueBytes, kCopyingLanes = 32 * Shape::kCopiers;
  static constexpr int kScalesPerLane = ceil_div(Shape::kTokens + kSegments, kCopyingLanes);
  static constexpr int kStageBytes = kScaleOffset + kStageAlignment;
  static_assert(Shape::kDepth == kFp8Block, "a stage must be one block of scales deep");

  CUtensorMap values[2];

  StreamedFp8(const Product& product, const Params& p) {
    require(!p.gated || kSegments == 2, "this variant takes no gated product");
    require(!p.gated || product.w_up || p.n % kHalf == 0,
            "the halves of joined FP8 weights must be multiples of 64 wide");
    const auto [gate, up] =
        sm90::row_halves(sm90::MatrixView::of(product.w.values), sm90::MatrixView::of(product.w_up.values),
                         product.has_joined_halves(), p.n);
    values[0] = make_tensor_map(gate, strip_width(p, Shape::kChannels));
    values[1] = make_tensor_map(up, kHalf);
  }

  CUTLASS_DEVICE void prefetch(const Params& p) const {
    cute::prefetch_tma_descriptor(&values[0]);
    if (p.gated) cute::prefetch_tma_descriptor(&values[1]);
  }

  CUTLASS_DEVICE int box_bytes(const Params&) const { return kValueBytes; }

  CUTLASS_DEVICE void load_boxes(const Params& p, const Tile& tile, int step, uint8_t* stage, Barrier& barrier) const {
    const sm90::Corner corner{step * kLineBytes / 2, tile.strip * strip_width(p, Shape::kChannels), tile.group};
    sm90::tma_load_once(values[0], corner, stage + Tokens::kBytes, barrier);
    if (p.gated) sm90::tma_load_once(values[1], corner, stage + Tokens::kBytes + kValueBytes / 2, barrier);
  }

  static constexpr bool kCopiesScales = true;
  class ScaleCopy {
   public:
    CUTLASS_DEVICE ScaleCopy(const mma::Params& p, const Tile& tile, int step) {
      const Channel segment(p, Shape::kChannels, tile.strip, lane() % 16 % kSegments * kSegment);
      const float* of_segment = p.fp8_scales[segment.is_up].of_row(min(segment.column, p.n - 1), tile.group);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kScalesPerLane; ++i) {
        const bool is_token = kCopyingLanes * i < Shape::kTokens && own_row(i) < tile.rows;
        const int source = is_token ? source_row(p, tile.first_row + own_row(i)) : -1;
        strides_[i] = 4 * (source >= 0 ? p.x_scales.depth_stride : p.fp8_scales[0].depth_stride);
        const float* first = source >= 0 ? p.x_scales.of_row(source, 0) : of_segment;
        from_[i] = ptx::offset_now(reinterpret_cast<const char*>(first), step, strides_[i]);
        // Under PDL the copies wait for x, and the weights' scales need not.
        if (Shape::kTokens == 16 && source < 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(from_[i]));
      }
    }

    CUTLASS_DEVICE void copy_next(uint32_t stage) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kScalesPerLane; ++i) {
        ptx::copy_word_async(stage + kScaleOffset + 4 * own_row(i), from_[i], true);
        from_[i] += strides_[i];
      }
    }

   private:
    static CUTLASS_DEVICE int own_row(int i) { return kCopyingLanes * i + threadIdx.x % kCopyingLanes; }

    const char* from_[kScalesPerLane];
    uint32_t strides_[kScalesPerLane];
  };

  template <class Element, class Ring>
  static CUTLASS_DEVICE void multiply(const Params& p, const Job& job, Ring& ring, float* accumulators) {
    using Input = typename Shape::Recipe::template Mma<Element>;
    constexpr int kAccumulators = Shape::kAccumulators, kScales = Shape::kIsSwapped ? kAccumulators / 2 : 2 * kSegments;
    using MmaShape = cute::Shape<cute::Int<sm90::kPanel>, cute::Int<2 * kAccumulators>, cute::Int<2 * sm90::kSlice>>;
    using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Input, Input, float, MmaShape>());
    using Operand = sm90::OperandDescriptor<true>;
    const int warp = sm90::uniform(threadIdx.x / 32), panel = warp / sm90::kWarpsPerWarpgroup * sm90::kPanelBytes;
    const int m_side = (Shape::kIsSwapped ? Tokens::kBytes : 0) + panel,
              n_side = Shape::kIsSwapped ? 0 : Tokens::kBytes;

    struct Step {
      float accumulators[kAccumulators] = {}, scales[kScales];
    };
    const auto start = [&](Step& step, const uint8_t* stage) {
      const uint64_t first = Operand::at(ptx::shared_address(stage), 0);
      sm90::pin<kAccumulators>(step.accumulators);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int byte = 0; byte < kLineBytes; byte += 2 * sm90::kSlice) {
        sm90::wgmma<Mma, 2 * kAccumulators>(step.accumulators, byte > 0, Operand::moved(first, m_side + byte),
                                            Operand::moved(first, n_side + byte));
      }
      cute::warpgroup_commit_batch();
      read_scales(p.fp8_scales[0], reinterpret_cast<const float*>(stage + kScaleOffset), warp, step.scales);
    };
    const auto finish = [&](Step& step) {
      sm90::pin<kAccumulators>(step.accumulators);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kAccumulators; ++i) {
        const int scale = Shape::kIsSwapped ? i / 4 * 2 + i % 2 : i / (kAccumulators / kSegments) * 2 + i / 2 % 2;
        accumulators[i] = fmaf(step.accumulators[i], step.scales[scale], accumulators[i]);
      }
      ring.release();
    };

    Step steps[2];
    int left = job.end - job.begin;
    // In a run, each step is scaled while the next is multiplied.
    const auto take_runs = [&]<int kRun>() {
      CUTLASS_PRAGMA_NO_UNROLL
      for (; left >= kRun; left -= kRun) {
        start(steps[0], ring.wait());
        CUTLASS_PRAGMA_UNROLL
        for (int i = 1; i < kRun; ++i) {
          Ring ahead = ring;
          ahead.advance();
          start(steps[i % 2], ahead.wait());
          cute::warpgroup_wait<1>();
          finish(steps[1 - i % 2]);
        }
        cute::warpgroup_wait<0>();
        finish(steps[1 - kRun % 2]);
      }
    };
    // A lone consumer has nobody else to hide its latency.
    if constexpr (Shape::kThreads == sm90::kWarpgroup && kAccumulators <= 32) {
      if constexpr (!Shape::kIsSwapped) take_runs.template operator()<8>();
      take_runs.template operator()<4>();
    }
    take_runs.template operator()<1>();
  }

 private:
  // Multiplies the scales of this thread's tokens by those of its channels.
  template <int kCount>
  static CUTLASS_DEVICE void read_scales(const BlockScales& of_w, const float* stored, int warp,
                                         float (&scales)[kCount]) {
    const float* of_segments = stored + Shape::kTokens;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (Shape::kIsSwapped) {
        const float2 x = reinterpret_cast<const float2*>(stored)[2 * i + lane() % 4];
        const float w = of_w.value(of_segments[16 * warp / kSegment]);
        scales[i] = x.x * w, scales[i + 1] = x.y * w;
      } else {
        const float* x = stored + 16 * warp + lane() / 4;
        const float w = of_w.value(of_segments[i / 2]);
        scales[i] = x[0] * w, scales[i + 1] = x[8] * w;
      }
    }
  }
};

}  // namespace jax_cutlass::streamer
