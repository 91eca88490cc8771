// This epilogue of `UnswappedFp8` writes `alpha * row_scale * (accumulators + bias)` in 16 bits, or with `kActivates`
// its activation.
#pragma once

#include "kernels/epilogue_math.cuh"
#include "kernels/persistent/epilogue/quantized_output.cuh"

namespace jax_cutlass::persistent {

// Sends panels of 64 rows through a consumer's store tiles, which hold two, and through its weights in the stage that
// the main loop has held. So a whole tile leaves with no wait for TMA. All of a consumer's threads make every call.
class PanelWriter {
 public:
  using Store = RaggedStore<UnswappedFp8::kHalf>;

  CUTLASS_DEVICE explicit PanelWriter(ConsumerContext& context) : context_(context) {}

  // Returns the memory for the panel that goes to `corner`.
  CUTLASS_DEVICE uint8_t* add(const Store& store, Corner corner, int rows) {
    if (count_ == (context_.stages.held < 0 ? 2 : 4)) flush();
    if (count_ == 0) {
      StoreTileWriter::drain();
      context_.store_tiles.sync();
    }
    if (count_ == warp_) store_ = &store, corner_ = corner, rows_ = rows;
    return slot(count_++);
  }

  // Each warp sends one panel, since a thread waits until TMA takes its store.
  CUTLASS_DEVICE void flush() {
    ptx::fence_async_proxy();
    context_.store_tiles.sync();
    if (warp_ < count_ && cute::elect_one_sync()) {
      (*store_)(corner_, rows_, slot(warp_));
      cute::tma_store_arrive();
    }
    __syncwarp();
    count_ = 0;
  }

 private:
  CUTLASS_DEVICE uint8_t* slot(int index) const {
    SharedStorage& shared = context_.shared;
    uint8_t* first = index < 2 ? shared.store_tiles[context_.consumer][0]
                               : shared.stages[context_.stages.held] + 2 * context_.consumer * kPanelBytes;
    return first + index % 2 * kPanelBytes;
  }

  ConsumerContext& context_;
  const int warp_ = uniform(Fragment::warp());
  int count_ = 0, rows_ = 0;
  const Store* store_ = nullptr;
  Corner corner_{};
};

template <bool kActivates>
struct UnswappedEpilogue {
  static constexpr bool kHasInput = false, kDefersStores = false;
  using Store = PanelWriter::Store;

  Store output, pre;          // `pre` has a matrix for each half.
  QuantizedOutput quantized;  // If present, this takes the place of `output`.
  const float *alpha, *row_scale;
  IndexedRows x;       // The epilogue zeroes the rows that this one's index drops.
  FloatArray bias[2];  // A consumer's two panels use these: the halves of a gated product, or the same array twice.
  int bias_pitch, columns;
  ActivationFunction function;
  bool gated, keeps_pre, only_pre;

  CUTLASS_DEVICE UnswappedFp8::Share share(const WideTile& tile, int consumer) const {
    return {tile, consumer, columns, kActivates && gated};
  }
  CUTLASS_DEVICE int column(const WideTile& tile, int panel) const {
    return panel_column(tile, panel, kActivates && gated);
  }
  CUTLASS_DEVICE bool is_idle(const WideTile& tile, int consumer) const {
    return column(tile, share(tile, consumer).first_panel) >= columns;
  }

  template <class Element, TileLayout kLayout>
  class ForTile {
    static constexpr int kCount = UnswappedFp8::kAccumulatorsPerHalf / 2;
    using Panel = PanelAccumulators;

   public:
    // The main loop has no registers to spare for the rows' scales and indices, so they wait in L1.
    CUTLASS_DEVICE ForTile(const UnswappedEpilogue& params, const WideTile& tile, int) : params_(params) {
      const int line = threadIdx.x % kWarpgroup, row = tile.own_first_row() + line;
      if (line < tile.own_rows() && params.row_scale) ptx::prefetch(params.row_scale + row);
      if (line < tile.own_rows() && params.x.index) ptx::prefetch(params.x.index + row);
      __syncwarp();
    }

    CUTLASS_DEVICE void finish(const WideTile& tile, Accumulators& accumulators, bool, ConsumerContext& context) const {
      const UnswappedFp8::Share share = params_.share(tile, context.consumer);
      const int warp_row = Fragment::warp() * kWarpRows;
      PanelWriter writer(context);
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int line = (share.first_half + half) * UnswappedFp8::kHalf;
        const int first_row = tile.own_first_row() + line, rows = min(tile.own_rows() - line, UnswappedFp8::kHalf);
        if (half == share.halves || rows <= 0) break;
        Panel panels[2];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kCount; ++i) panels[i / kCount][i % kCount] = accumulators[half * 2 * kCount + i];
        auto send = [&](const Store& store, int panel, int matrix) {
          const Corner corner{params_.column(tile, share.first_panel + panel), first_row, matrix};
          write(panels[panel], writer.add(store, corner, rows) + warp_row * kLineBytes);
        };

        if (params_.bias[0] && tile.group >= 0) {
          for (int panel : {0, 1}) add_bias(tile, share.first_panel, panel, panels[panel]);
        }
        scale(tile, first_row, rows, panels);
        if constexpr (kActivates) {
          if (params_.keeps_pre) {
            for (int panel : {0, 1}) send(params_.pre, panel, params_.gated ? panel : 0);
          }
          if (params_.only_pre) continue;
          params_.function.apply(panels[0], panels[1], params_.gated);
          if (params_.quantized) {
            quantize_output(tile, share.first_panel, first_row + warp_row, rows - warp_row, panels, context);
            continue;
          }
        }
        send(params_.output, 0, 0);
        if (!kActivates || !params_.gated) send(params_.output, 1, 0);
      }
      writer.flush();
    }

   private:
    CUTLASS_DEVICE void add_bias(const WideTile& tile, int first_panel, int panel, Panel& values) const {
      const int first = params_.column(tile, first_panel + panel) + lane() % 4 * 2;
      const int64_t start = int64_t(tile.group) * params_.bias_pitch + first;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        if (first + 2 * i >= params_.columns) continue;
        for (int j : {0, 1}) {
          const float bias = params_.bias[panel].template load<Element>(start + 2 * i + j);
          values[i + j] = scale_and_bias(values[i + j], {.bias = bias});
          values[i + 2 + j] = scale_and_bias(values[i + 2 + j], {.bias = bias});
        }
      }
    }

    CUTLASS_DEVICE void scale(const WideTile& tile, int first_row, int rows, Panel (&panels)[2]) const {
      if (!params_.alpha && !params_.row_scale && !params_.x.index && tile.group >= 0) return;
      float factors[2];
      bool dropped[2];
      for (int own : {0, 1}) {
        const int row = first_row + min(Fragment::warp() * kWarpRows + own * 8 + lane() / 4, rows - 1);
        factors[own] = value_or(params_.alpha, 1.f) * (params_.row_scale ? params_.row_scale[row] : 1.f);
        dropped[own] = tile.group < 0 || !params_.x.holds(params_.x.source(row));
      }
      if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1 || dropped[0] || dropped[1])) return;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        float& value = panels[i / kCount][i % kCount];
        value = dropped[i / 2 % 2] ? 0.f : scale_and_bias(value, {.row_scale = factors[i / 2 % 2]});
      }
    }

    CUTLASS_DEVICE void quantize_output(const WideTile& tile, int first_panel, int first_row, int rows,
                                        const Panel* panels, ConsumerContext& context) const {
      const int column = params_.column(tile, first_panel);
      if (!params_.gated)
        return params_.quantized.template quantize_output<Element, 2>(panels, first_row, rows, column, false, context);
      const bool shares = params_.column(tile, 2) < params_.columns;
      params_.quantized.template quantize_output<Element, 1>(panels, first_row, rows, column, shares, context);
    }

    static CUTLASS_DEVICE void write(const Panel& values, uint8_t* data) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; i += 8) {
        auto word = [&](int j) { return pack<Element>(values[i + 2 * j], values[i + 2 * j + 1]); };
        auto& row = *reinterpret_cast<cute::uint128_t*>(data + swizzled(lane() % 16, i / 4 + lane() / 16));
        cute::SM90_U32x4_STSM_N::copy(word(0), word(1), word(2), word(3), row);
      }
    }

    const UnswappedEpilogue& params_;
  };
};

}  // namespace jax_cutlass::persistent
