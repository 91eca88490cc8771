// This epilogue of `UnswappedFp8` fuses the activation's derivative. It gives what `ActivationGradientEpilogue` does.
//
// Each 64 rows of a consumer take one stage. For each of its two panels, that has the gates and the up half, whose
// gradients take their places, and room for the scaled activation. A warp touches only its own 16 rows, and sends them
// itself, so warps never wait for each other.
#pragma once

#include "kernels/epilogue_math.cuh"
#include "kernels/persistent/epilogue/quantized_output.cuh"

namespace jax_cutlass::persistent {

struct UnswappedDerivative {
  static constexpr bool kHasInput = true, kDefersStores = false;
  static constexpr int kHalf = UnswappedFp8::kHalf, kUp = kPanelBytes, kScaled = 2 * kPanelBytes;
  static constexpr int kPanelPitch = 3 * kPanelBytes;
  using Store = RaggedStore<kWarpRows>;

  // A portion is what a consumer has of a tile in one stage. It may have no rows, or no panels.
  struct Portion {
    int first_row, rows, first_column, panels;

    CUTLASS_DEVICE Portion(const WideTile& tile, int consumer, int columns, int pass) {
      const UnswappedFp8::Share share(tile, consumer, columns, false);
      const int line = (share.first_half + pass) * kHalf;
      first_row = tile.own_first_row() + line, rows = tile.own_rows() - line;
      first_column = tile.column(share.first_panel);
      panels = rows > 0 && pass < share.halves ? (first_column < columns) + (first_column + kPanel < columns) : 0;
    }
  };

  struct Input {
    CUtensorMap pre;  // This has a matrix for each half.
    int halves, columns;

    static CUTLASS_DEVICE int passes(const WideTile& tile) { return 1 + (tile.height() > kHalf); }

    // Rows in no group are read from outside the matrix, which gives zeros.
    CUTLASS_DEVICE void load(const WideTile& tile, StageWriter& stages) const {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int turn = 0; turn < passes(tile) * kConsumers; ++turn) {
        const Portion portion(tile, turn % kConsumers, columns, turn / kConsumers);
        uint8_t* stage = stages.acquire();
        if (!stages.copies && cute::elect_one_sync()) {
          stages.barrier().arrive_expecting(portion.panels * halves * kPanelBytes);
          CUTLASS_PRAGMA_NO_UNROLL
          for (int box = 0; box < portion.panels * halves; ++box) {
            const int panel = box >> (halves - 1), half = box & (halves - 1);
            tma_load(pre, {portion.first_column + panel * kPanel, tile.group < 0 ? -kHalf : portion.first_row, half},
                     stage + panel * kPanelPitch + half * kUp, stages.barrier());
          }
        }
        stages.commit();
      }
    }
  };

  Input input;
  Store d_pre, scaled_activation;
  QuantizedOutput quantized;
  ActivationFunction function;
  const float* row_scale;
  float* row_dots;
  int rows;

  CUTLASS_DEVICE bool has_input() const { return true; }
  CUTLASS_DEVICE bool reads_input(const Tile&) const { return true; }
  CUTLASS_DEVICE bool is_idle(const WideTile& tile, int consumer) const {
    return Portion(tile, consumer, input.columns, 0).first_column >= input.columns;
  }

  template <class Element, TileLayout kLayout>
  class ForTile {
   public:
    // The main loop has no registers to spare for the scales, so they wait in L1.
    CUTLASS_DEVICE ForTile(const UnswappedDerivative& params, const WideTile& tile, int) : params_(params) {
      const int line = threadIdx.x % kWarpgroup;
      if (line < tile.own_rows()) ptx::prefetch(params.row_scale + tile.own_first_row() + line);
      __syncwarp();
    }

    CUTLASS_DEVICE void finish(const WideTile& tile, const Accumulators& accumulators, bool,
                               ConsumerContext& context) const {
      InputReader</*kStoresInPlace=*/true> pre(context.stages, context.consumer);
      const int warp_row = uniform(Fragment::warp()) * kWarpRows;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pass = 0; pass < Input::passes(tile); ++pass) {
        uint8_t* data = pre.take(EpilogueInput::kStoreTilesPerStage) + warp_row * kLineBytes;
        Portion own(tile, context.consumer, params_.input.columns, pass);
        own.first_row += warp_row, own.rows = min(own.rows - warp_row, kWarpRows);
        if (own.rows <= 0 || own.panels == 0) continue;

        float scales[2], dots[2] = {};
        for (int i : {0, 1}) {
          scales[i] = tile.group < 0 ? 0.f : params_.row_scale[own.first_row + min(row_in_warp(i), own.rows - 1)];
        }
        CUTLASS_PRAGMA_NO_UNROLL
        for (int panel = 0; panel < own.panels; ++panel) {
          PanelAccumulators values;
          take(accumulators, 2 * pass + panel, values);
          params_.function.visit(
              [&](auto function) { derive(function, values, scales, data + panel * kPanelPitch, dots); });
          send(own, panel, data + panel * kPanelPitch);
        }
        const int64_t part = own.first_column / (2 * kPanel) * 4 + lane() % 4;
        for (int i : {0, 1}) {
          if (row_in_warp(i) < own.rows)
            params_.row_dots[part * params_.rows + own.first_row + row_in_warp(i)] = dots[i];
        }
        if (params_.quantized) quantize_gradient(own, data);
      }
      pre.finish();
    }

   private:
    // Registers cannot be indexed at run time, so this branches.
    static CUTLASS_DEVICE void take(const Accumulators& accumulators, int index, PanelAccumulators& values) {
      auto from = [&](int constant) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < std::size(values); ++i) values[i] = accumulators[constant * std::size(values) + i];
      };
      index < 2 ? (index == 0 ? from(0) : from(1)) : (index == 2 ? from(2) : from(3));
    }

    template <class Function>
    CUTLASS_DEVICE void derive(Function function, const PanelAccumulators& accumulators, const float (&scales)[2],
                               uint8_t* data, float (&dots)[2]) const {
      using Sixteen = HalfFragment<Element>;  // It holds sixteen columns here, not rows.
      const bool gated = params_.input.halves == 2;
      auto at = [&](int panel, int i) -> cute::uint128_t& {
        return *reinterpret_cast<cute::uint128_t*>(data + panel + swizzled(lane() % 16, 2 * i + lane() / 16));
      };
      auto load = [&](int panel, int i) {
        Sixteen v;
        cute::SM75_U32x4_LDSM_N::copy(at(panel, i), v.words[0], v.words[1], v.words[2], v.words[3]);
        return v;
      };
      auto store = [&](const Sixteen& v, int panel, int i) {
        cute::SM90_U32x4_STSM_N::copy(v.words[0], v.words[1], v.words[2], v.words[3], at(panel, i));
      };

      // No load may pass a store, so each load is an iteration ahead.
      Sixteen next_gate = load(0, 0), next_up = gated ? load(kUp, 0) : Sixteen::filled(1);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Sixteen gate = next_gate, up = next_up;
        if (i < 3) next_gate = load(0, i + 1);
        if (i < 3 && gated) next_up = load(kUp, i + 1);
        Sixteen d_gate, d_up, scaled;
        CUTLASS_PRAGMA_UNROLL
        for (int word = 0; word < 4; ++word) {
          auto results = [&](int j) {
            const Activated activated = function(gate[j], up[j]);
            const ActivationBackward back = activation_backward(activated, accumulators[8 * i + j], scales[word % 2]);
            dots[word % 2] += back.d_row_scale();
            return float3{back.d_gate(), back.d_up(), back.output()};
          };
          const float3 low = results(2 * word), high = results(2 * word + 1);
          d_gate.words[word] = pack<Element>(low.x, high.x);
          d_up.words[word] = pack<Element>(low.y, high.y);
          scaled.words[word] = pack<Element>(low.z, high.z);
        }
        store(d_gate, 0, i);
        store(d_up, kUp, i);
        store(scaled, kScaled, i);
      }
    }

    CUTLASS_DEVICE void send(const Portion& own, int panel, const uint8_t* data) const {
      ptx::fence_async_proxy();
      __syncwarp();
      if (cute::elect_one_sync()) {
        const int column = own.first_column + panel * kPanel;
        params_.d_pre({column, own.first_row, 0}, own.rows, data);
        if (params_.input.halves == 2) params_.d_pre({column, own.first_row, 1}, own.rows, data + kUp);
        params_.scaled_activation({column, own.first_row, 0}, own.rows, data + kScaled);
        cute::tma_store_arrive();
      }
      __syncwarp();
    }

    // Reading the gradient back gives each lane adjacent columns. TMA reads the stage meanwhile.
    CUTLASS_DEVICE void quantize_gradient(const Portion& own, const uint8_t* data) const {
      const int own_lane = ptx::opaque(lane());  // Without this, the offsets would be kept through the main loop.
      CUTLASS_PRAGMA_NO_UNROLL
      for (int half = 0; half < params_.input.halves; ++half) {
        uint32_t words[2][16] = {};
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int row = i / 4, panel = i / 2 % 2, chunk = own_lane % 4 * 2 + i % 2;
          if (panel == 1 && own.panels == 1) continue;
          const uint8_t* source = data + panel * kPanelPitch + half * kUp + swizzled(8 * row + own_lane / 4, chunk);
          const uint4 eight = *reinterpret_cast<const uint4*>(source);
          uint32_t* to = words[row] + i % 4 * 4;
          to[0] = eight.x, to[1] = eight.y, to[2] = eight.z, to[3] = eight.w;
        }
        const int first_column = half * (params_.quantized.columns / 2) + own.first_column;
        CUTLASS_PRAGMA_UNROLL
        for (int row = 0; row < 2; ++row) {
          const float scale = scale_for(largest_in_row(largest_in<Element>(words[row]))), inverse = inverse_of(scale);
          auto four = [&](int i) { return four_to_fp8<Element>(words[row][2 * i], words[row][2 * i + 1], inverse); };
          const uint4 bytes[2] = {{four(0), four(1), four(2), four(3)}, {four(4), four(5), four(6), four(7)}};
          if (row_in_warp(row) >= own.rows) continue;
          for (int panel : {0, 1}) {
            params_.quantized.store(own.first_row + row_in_warp(row), first_column + panel * kPanel, bytes[panel],
                                    scale);
          }
        }
      }
    }

    const UnswappedDerivative& params_;
  };
};

}  // namespace jax_cutlass::persistent
