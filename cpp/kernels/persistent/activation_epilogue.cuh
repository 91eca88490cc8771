// The epilogues of a mixture-of-experts layer: the activation, and its derivative. Both need the wide layout.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/persistent/epilogue_io.cuh"

namespace jax_cutlass::persistent {

// Writes `activation(sums + bias)` and, if asked, `sums + bias`.
struct ActivationEpilogue {
  Output output;
  Output pre;  // A matrix for each half
  ActivationFunction function;
  FloatArray bias[2];  // For a consumer's two panels: the halves of a gated product, or the same array twice
  int bias_pitch;
  int columns;
  bool gated, keeps_pre;

  CUTLASS_DEVICE int column(const WideTile& tile, int consumer, int panel) const {
    return gated ? tile.gated_column(2 * consumer) : tile.column(2 * consumer + panel);
  }
  CUTLASS_DEVICE bool is_idle(const WideTile& tile, int consumer) const { return column(tile, consumer, 0) >= columns; }

  template <class Element, TileLayout kLayout>
  class ForTile {
   public:
    CUTLASS_DEVICE ForTile(const ActivationEpilogue& params, const WideTile& tile, int consumer) : params_(params) {
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < 2; ++panel) {
        if (!params.bias[panel] || tile.group < 0) continue;
        bias_[panel].template fetch<Element>(params.bias[panel], int64_t(tile.group) * params.bias_pitch,
                                             params.column(tile, consumer, panel), params.columns);
      }
    }

    CUTLASS_DEVICE void finish(const WideTile& tile, const Accumulators& sums, bool, ConsumerContext& context) {
      if (params_.gated && !params_.keeps_pre) return write_at_once(tile, sums, context);
      PieceWriter& pieces = context.pieces;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pair = 0; pair < tile.patches() / 2; ++pair) {
        Patch first = Patch::of<kLayout>(sums, 2 * pair), second = Patch::of<kLayout>(sums, 2 * pair + 1);
        auto piece = [&](int panel) {
          const int column = params_.column(tile, context.consumer, panel);
          return Piece::at(tile, pair * kPieceRows, column, params_.gated ? panel : 0);
        };
        auto write_both = [&](const Output& output) {
          pieces.acquire<2>();
          context.copy.store<Element>(first, pieces[0]);
          context.copy.store<Element>(second, pieces[1]);
          pieces.publish<2>([&](int panel, uint8_t* data) { output.store(piece(panel), data); });
        };

        if (params_.bias[0]) {
          bias_[0].add_to(first);
          bias_[1].add_to(second);
        }
        if (params_.keeps_pre) write_both(params_.pre);
        params_.function.apply(first.values, second.values, params_.gated);
        if (!params_.gated) {
          write_both(params_.output);
          continue;
        }
        pieces.acquire<1>();
        context.copy.store<Element>(first, pieces[0]);
        pieces.publish<1>([&](int, uint8_t* data) { params_.output.store(piece(0), data); });
      }
    }

   private:
    // A gated result alone fits in the pieces, and so needs only one round of barriers.
    CUTLASS_DEVICE void write_at_once(const WideTile& tile, const Accumulators& sums, ConsumerContext& context) const {
      static_assert(2 * kPieceSlots * Patch::kSize == kAccumulators);
      PieceWriter& pieces = context.pieces;
      pieces.acquire<kPieceSlots>();
      CUTLASS_PRAGMA_UNROLL
      for (int pair = 0; pair < kPieceSlots; ++pair) {
        if (2 * pair >= tile.patches()) break;
        Patch gate = Patch::of<kLayout>(sums, 2 * pair), up = Patch::of<kLayout>(sums, 2 * pair + 1);
        if (params_.bias[0]) bias_[0].add_to(gate), bias_[1].add_to(up);
        params_.function.apply(gate.values, up.values, true);
        context.copy.store<Element>(gate, pieces[pair]);
      }
      const int column = params_.column(tile, context.consumer, 0);
      pieces.publish<kPieceSlots>(
          [&](int pair, uint8_t* data) { params_.output.store(Piece::at(tile, pair * kPieceRows, column), data); });
    }

    const ActivationEpilogue& params_;
    PanelBias bias_[2];
  };
};

// The sums are the gradient of the activation, before `row_scale`. Each warp leaves its part of every row's dot
// product of the sums with the activation in a row of `row_dots`.
struct ActivationGradientEpilogue {
  EpilogueInput input;  // `pre`, a matrix for each half
  Output d_pre;         // Likewise
  Output scaled_activation;
  ActivationFunction function;
  const float* row_scale;
  float* row_dots;
  int rows, columns;

  CUTLASS_DEVICE bool has_input() const { return true; }
  CUTLASS_DEVICE bool reads_input(const Tile& tile) const { return tile.group >= 0; }
  CUTLASS_DEVICE bool is_idle(const WideTile& tile, int consumer) const { return tile.column(2 * consumer) >= columns; }

  template <class Element, TileLayout kLayout>
  class ForTile {
   public:
    CUTLASS_DEVICE ForTile(const ActivationGradientEpilogue& params, const WideTile& tile, int) : params_(params) {
      const bool live = tile.group >= 0 && scales_.row(0) < tile.own_rows();
      scales_.fetched[0] = live ? params.row_scale[tile.own_first_row() + scales_.row(0)] : 0.f;
    }

    CUTLASS_DEVICE void finish(const WideTile& tile, const Accumulators& sums, bool has_input,
                               ConsumerContext& context) {
      const int patches = tile.patches(), halves = params_.input.parts;
      const bool gated = halves == 2;
      InputReader</*kStoresInPlace=*/true> pre(context.stages, context.consumer);
      scales_.share(context.shared, context.consumer, true);

      float dots[Patch::kOwnRows] = {};
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = 0; index < patches; ++index) {
        const int row = index / 2 * kPieceRows, column = tile.column(2 * context.consumer + index % 2);
        uint8_t* input = has_input ? pre.take(halves) : nullptr;
        float scales[Patch::kOwnRows];
        scales_.read(context.shared, context.consumer, row, scales);
        const Patch patch = Patch::of<kLayout>(sums, index);
        PieceWriter& pieces = context.pieces;
        pieces.acquire<1>();

        // A whole patch at a time would spill.
        CUTLASS_PRAGMA_UNROLL
        for (int part = 0; part < 2; ++part) {
          using Half = HalfPatch<Element>;
          const Half gate = has_input ? context.copy.load<Element>(input, part) : Half::filled(0);
          const Half up = has_input && gated ? context.copy.load<Element>(input + kPieceBytes, part) : Half::filled(1);
          Half d_gate, d_up, scaled;
          params_.function.visit([&](auto function) {
            CUTLASS_PRAGMA_UNROLL
            for (int word = 0; word < Half::kSize / 2; ++word) {
              auto results = [&](int i) {
                const int own_row = Patch::own_row(part * Half::kSize + i);
                const Activated at = function(gate[i], up[i]);
                const float sum = patch[part * Half::kSize + i], gradient = scales[own_row] * sum;
                dots[own_row] += sum * at.value;
                return float3{gradient * at.gate_slope, gradient * at.up_slope, scales[own_row] * at.value};
              };
              const float3 low = results(2 * word), high = results(2 * word + 1);
              d_gate.words[word] = pack<Element>(low.x, high.x);
              d_up.words[word] = pack<Element>(low.y, high.y);
              scaled.words[word] = pack<Element>(low.z, high.z);
            }
          });
          if (has_input) context.copy.store(d_gate, input, part);
          if (has_input && gated) context.copy.store(d_up, input + kPieceBytes, part);
          context.copy.store(scaled, pieces[0], part);
        }
        pieces.publish<1>([&](int, uint8_t* scaled) {
          params_.scaled_activation.store(Piece::at(tile, row, column), scaled);
          // The gradient has taken the input's place. Rows in no group have none, and all their results are zero.
          CUTLASS_PRAGMA_NO_UNROLL
          for (int half = 0; half < halves; ++half) {
            params_.d_pre.store(Piece::at(tile, row, column, half), has_input ? input + half * kPieceBytes : scaled);
          }
        });
        if (index % 2) flush_dots(tile, row, column - kPanel, dots);
      }
      pre.finish();
    }

   private:
    // Sums over the 8 lanes that share this thread's rows. Each exchange halves the rows that a lane keeps.
    CUTLASS_DEVICE void flush_dots(const WideTile& tile, int first_row, int first_column,
                                   float (&dots)[Patch::kOwnRows]) const {
      CUTLASS_PRAGMA_UNROLL
      for (int kept = Patch::kOwnRows / 2; kept > 0; kept /= 2) {
        const bool upper = lane() & 4 * kept;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kept; ++i) {
          const float keep = upper ? dots[i + kept] : dots[i], give = upper ? dots[i] : dots[i + kept];
          dots[i] = keep + __shfl_xor_sync(kAllLanes, give, 4 * kept);
        }
      }
      const int row = first_row + Patch::row(lane() / 4);
      if (row < tile.own_rows() && first_column < params_.columns) {
        const int64_t part = first_column / (2 * kPanel) * kWarpsPerWarpgroup + Patch::warp();
        params_.row_dots[part * params_.rows + tile.own_first_row() + row] = dots[0];
      }
      CUTLASS_PRAGMA_UNROLL
      for (float& dot : dots) dot = 0;
    }

    const ActivationGradientEpilogue& params_;
    RowFactors<kLayout> scales_;
  };
};

}  // namespace jax_cutlass::persistent
