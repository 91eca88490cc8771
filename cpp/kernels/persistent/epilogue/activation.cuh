// These epilogues fuse a mixture-of-experts layer's activation, and its derivative. Both need the wide layout.
#pragma once

#include "kernels/epilogue_math.cuh"
#include "kernels/persistent/epilogue/io.cuh"

namespace jax_cutlass::persistent {

// Writes `activation(accumulators + bias)`, `accumulators + bias`, or both.
struct ActivationEpilogue {
  static constexpr bool kHasInput = false, kDefersStores = false;

  Output output;
  Output pre;  // This has a matrix for each half.
  ActivationFunction function;
  FloatArray bias[2];  // A consumer's two panels use these: the halves of a gated product, or the same array twice.
  int bias_pitch;
  int columns;
  bool gated, keeps_pre, only_pre;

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

    CUTLASS_DEVICE void finish(const WideTile& tile, const Accumulators& accumulators, bool, ConsumerContext& context) {
      if (!kIsFloat32 && params_.gated && !params_.keeps_pre) return write_at_once(tile, accumulators, context);
      StoreTileWriter& store_tiles = context.store_tiles;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pair = 0; pair < tile.fragments() / 2; ++pair) {
        Fragment first = Fragment::of<kLayout>(accumulators, 2 * pair),
                 second = Fragment::of<kLayout>(accumulators, 2 * pair + 1);
        auto store_tile = [&](int panel) {
          const int column = params_.column(tile, context.consumer, panel);
          return StoreTile::at(tile, pair * kStoreTileRows, column, params_.gated ? panel : 0);
        };
        auto write_both = [&](const Output& output) {
          if constexpr (kIsFloat32) {
            write_float32(first, output, store_tile(0), context);
            return write_float32(second, output, store_tile(1), context);
          }
          store_tiles.acquire<2>();
          context.copy.store<Element>(first, store_tiles[0]);
          context.copy.store<Element>(second, store_tiles[1]);
          store_tiles.publish<2>([&](int panel, uint8_t* data) { output.store(store_tile(panel), data); });
        };

        if (params_.bias[0]) {
          bias_[0].add_to(first);
          bias_[1].add_to(second);
        }
        if (params_.keeps_pre) write_both(params_.pre);
        if (params_.only_pre) continue;
        params_.function.apply(first.values, second.values, params_.gated);
        if (!params_.gated) {
          write_both(params_.output);
        } else if constexpr (kIsFloat32) {
          write_float32(first, params_.output, store_tile(0), context);
        } else {
          store_tiles.acquire<1>();
          context.copy.store<Element>(first, store_tiles[0]);
          store_tiles.publish<1>([&](int, uint8_t* data) { params_.output.store(store_tile(0), data); });
        }
      }
    }

   private:
    static constexpr bool kIsFloat32 = std::is_same_v<Element, float>;

    static CUTLASS_DEVICE void write_float32(const Fragment& fragment, const Output& output, StoreTile at,
                                             ConsumerContext& context) {
      StoreTileWriter& store_tiles = context.store_tiles;
      store_tiles.acquire<2>();
      context.copy.store_float32(fragment, store_tiles[0], store_tiles[1]);
      store_tiles.publish<2>([&](int, uint8_t* data) {
        output.store(at, data);
        at.first_column += kPanel / 2;
      });
    }

    // A gated result alone fits in the store tiles, and so passes the barriers only once.
    CUTLASS_DEVICE void write_at_once(const WideTile& tile, const Accumulators& accumulators,
                                      ConsumerContext& context) const {
      static_assert(2 * kStoreSlots * Fragment::kSize == kAccumulators);
      StoreTileWriter& store_tiles = context.store_tiles;
      store_tiles.acquire<kStoreSlots>();
      CUTLASS_PRAGMA_UNROLL
      for (int pair = 0; pair < kStoreSlots; ++pair) {
        if (2 * pair >= tile.fragments()) break;
        Fragment gate = Fragment::of<kLayout>(accumulators, 2 * pair),
                 up = Fragment::of<kLayout>(accumulators, 2 * pair + 1);
        if (params_.bias[0]) bias_[0].add_to(gate), bias_[1].add_to(up);
        params_.function.apply(gate.values, up.values, true);
        context.copy.store<Element>(gate, store_tiles[pair]);
      }
      const int column = params_.column(tile, context.consumer, 0);
      store_tiles.publish<kStoreSlots>([&](int pair, uint8_t* data) {
        params_.output.store(StoreTile::at(tile, pair * kStoreTileRows, column), data);
      });
    }

    const ActivationEpilogue& params_;
    PanelBias bias_[2];
  };
};

// The accumulators are the gradient of the activation, before `row_scale`. Each warp leaves its part of every row's dot
// product of the accumulators with the activation in a row of `row_dots`.
struct ActivationGradientEpilogue {
  static constexpr bool kHasInput = true, kDefersStores = false;

  EpilogueInput input;  // This is `pre`, with a matrix for each half.
  Output d_pre;         // This has a matrix for each half too.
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

    CUTLASS_DEVICE void finish(const WideTile& tile, const Accumulators& accumulators, bool has_input,
                               ConsumerContext& context) {
      const int fragments = tile.fragments(), halves = params_.input.parts;
      const bool gated = halves == 2;
      InputReader</*kStoresInPlace=*/true> pre(context.stages, context.consumer);
      scales_.share(context.shared, context.consumer, true);

      float dots[Fragment::kOwnRows] = {};
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = 0; index < fragments; ++index) {
        const int row = index / 2 * kStoreTileRows, column = tile.column(2 * context.consumer + index % 2);
        uint8_t* input = has_input ? pre.take(halves) : nullptr;
        float scales[Fragment::kOwnRows];
        scales_.read(context.shared, context.consumer, row, scales);
        const Fragment fragment = Fragment::of<kLayout>(accumulators, index);
        StoreTileWriter& store_tiles = context.store_tiles;
        store_tiles.acquire<1>();

        // A whole fragment at a time would spill.
        CUTLASS_PRAGMA_UNROLL
        for (int part = 0; part < 2; ++part) {
          using Half = HalfFragment<Element>;
          const Half gate = has_input ? context.copy.load<Element>(input, part) : Half::filled(0);
          const Half up =
              has_input && gated ? context.copy.load<Element>(input + kStoreTileBytes, part) : Half::filled(1);
          Half d_gate, d_up, scaled;
          params_.function.visit([&](auto function) {
            CUTLASS_PRAGMA_UNROLL
            for (int word = 0; word < Half::kSize / 2; ++word) {
              auto results = [&](int i) {
                const int own_row = Fragment::own_row(part * Half::kSize + i);
                const Activated at = function(gate[i], up[i]);
                const ActivationBackward back =
                    activation_backward(at, fragment[part * Half::kSize + i], scales[own_row]);
                dots[own_row] += back.d_row_scale();
                return float3{back.d_gate(), back.d_up(), back.output()};
              };
              const float3 low = results(2 * word), high = results(2 * word + 1);
              d_gate.words[word] = pack<Element>(low.x, high.x);
              d_up.words[word] = pack<Element>(low.y, high.y);
              scaled.words[word] = pack<Element>(low.z, high.z);
            }
          });
          if (has_input) context.copy.store(d_gate, input, part);
          if (has_input && gated) context.copy.store(d_up, input + kStoreTileBytes, part);
          context.copy.store(scaled, store_tiles[0], part);
        }
        store_tiles.publish<1>([&](int, uint8_t* scaled) {
          params_.scaled_activation.store(StoreTile::at(tile, row, column), scaled);
          // The gradient has taken the input's place. Rows in no group have none, and all their results are zero.
          CUTLASS_PRAGMA_NO_UNROLL
          for (int half = 0; half < halves; ++half) {
            params_.d_pre.store(StoreTile::at(tile, row, column, half),
                                has_input ? input + half * kStoreTileBytes : scaled);
          }
        });
        if (index % 2) flush_dots(tile, row, column - kPanel, dots);
      }
      pre.finish();
    }

   private:
    // Sums over the 8 lanes that share this thread's rows. Each exchange halves the rows that a lane keeps.
    CUTLASS_DEVICE void flush_dots(const WideTile& tile, int first_row, int first_column,
                                   float (&dots)[Fragment::kOwnRows]) const {
      CUTLASS_PRAGMA_UNROLL
      for (int kept = Fragment::kOwnRows / 2; kept > 0; kept /= 2) {
        const bool upper = lane() & 4 * kept;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kept; ++i) {
          const float keep = upper ? dots[i + kept] : dots[i], give = upper ? dots[i] : dots[i + kept];
          dots[i] = keep + __shfl_xor_sync(kAllLanes, give, 4 * kept);
        }
      }
      const int row = first_row + Fragment::row(lane() / 4);
      if (row < tile.own_rows() && first_column < params_.columns) {
        const int64_t part = first_column / (2 * kPanel) * kWarpsPerWarpgroup + Fragment::warp();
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
