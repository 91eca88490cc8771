// This epilogue writes a weight gradient in float32: `alpha * accumulators + beta * c`.
//
// `c` comes through the stages, unless `beta` is 0. A tile reads its part before it writes it, and each element has one
// writer, so `out` may be `c`, and the sums repeat. Having TMA add the tile in L2 instead is slower.
#pragma once

#include "kernels/persistent/epilogue/epilogue.cuh"

namespace jax_cutlass::persistent {

// Tiles must be a multiple of this tall, so that no store tile spans both blocks of a cluster. TMA clips the last one.
constexpr int kFloat32RowUnit = kClusterSize * kStoreTileRows;

// Sends a consumer's fragments to the output. Registers keep the last ones until the next tile's steps have begun.
template <TileLayout kLayout>
class Float32Store {
 public:
  static constexpr int kFragments = kAccumulators / Fragment::kSize, kKept = kStoreSlots / 2;

  CUTLASS_DEVICE Float32Store() {}
  CUTLASS_DEVICE Float32Store(const BlockTile<kLayout>& tile, int consumer)
      : first_{tile.column(consumer * kPanels), tile.own_first_row(), tile.matrix} {}

  // Takes the tile's fragments in order. `index` must be a constant.
  CUTLASS_DEVICE void take(int index, const Fragment& fragment, const CUtensorMap& output, ConsumerContext& context) {
    if (index < kFragments - kKept) return send<1>(index, &fragment, output, context);
    kept_[index - (kFragments - kKept)] = fragment;
    due_ = kKeptStep;
  }

  CUTLASS_DEVICE void at_step(int step, const CUtensorMap& output, ConsumerContext& context) {
    if (step == due_) flush(output, context);
  }

  CUTLASS_DEVICE void flush(const CUtensorMap& output, ConsumerContext& context) {
    if (due_ >= 0) send<kKept>(kFragments - kKept, kept_, output, context);
    due_ = -1;
  }

 private:
  static constexpr int kKeptStep = 3;  // By then TMA has read the others.
  static constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
  static_assert(kKept == kFloat32RowUnit / kStoreTileRows, "a tile has all of the kept fragments, or none");

  template <int kCount>
  CUTLASS_DEVICE void send(int first, const Fragment* fragments, const CUtensorMap& output,
                           ConsumerContext& context) const {
    StoreTileWriter& store_tiles = context.store_tiles;
    store_tiles.acquire<2 * kCount>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i)
      FragmentCopy::store_float32(fragments[i], store_tiles[2 * i], store_tiles[2 * i + 1]);
    store_tiles.publish<2 * kCount>([&](int i, uint8_t* data) {
      const int index = first + i / 2, column = first_.column + index % kPanels * kPanel + i % 2 * kPanel / 2;
      cute::SM90_TMA_STORE_3D::copy(&output, data, column, first_.row + index / kPanels * kStoreTileRows,
                                    first_.matrix);
    });
    __syncwarp();
  }

  Fragment kept_[kKept] = {};
  Corner first_ = {};
  int due_ = -1;  // The kept fragments are sent at this step.
};

struct Float32GradientEpilogue {
  static constexpr bool kHasInput = true, kDefersStores = true;

  // Loads `c`, whose matrices are seen one below the other.
  struct Input {
    EpilogueInput boxes;  // It has no parts if there is no `c`.
    int rows;

    template <TileLayout kLayout>
    CUTLASS_DEVICE void load(BlockTile<kLayout> tile, StageWriter& stages) const {
      tile.first_row += tile.matrix * rows;
      boxes.load(tile, stages);
    }
  };

  Input input;
  CUtensorMap output;
  const float *alpha, *beta;
  int columns;

  // With `beta == 0`, `c` is not read: it may hold NaN.
  CUTLASS_DEVICE bool has_input() const { return input.boxes.parts > 0 && value_or(beta, 1.f) != 0; }
  CUTLASS_DEVICE bool reads_input(const Tile&) const { return true; }

  template <TileLayout kLayout>
  CUTLASS_DEVICE bool is_idle(const BlockTile<kLayout>& tile, int consumer) const {
    return tile.column(consumer * BlockTile<kLayout>::kPanelsPerConsumer) >= columns;
  }

  template <class Element, TileLayout kLayout>
  class ForTile {
    using Block = BlockTile<kLayout>;
    using Store = Float32Store<kLayout>;

   public:
    // An empty group's product is 0, whatever `alpha` is.
    CUTLASS_DEVICE ForTile(const Float32GradientEpilogue& params, const Block& tile, int)
        : params_(params),
          alpha_(tile.slices > 0 ? value_or(params.alpha, 1.f) : 0.f),
          beta_(value_or(params.beta, 1.f)) {}

    CUTLASS_DEVICE void finish(const Block& tile, const Accumulators& accumulators, bool has_input,
                               ConsumerContext& context) const {
      finish_later(tile, accumulators, has_input, context).flush(params_.output, context);
    }

    CUTLASS_DEVICE Store finish_later(const Block& tile, const Accumulators& accumulators, bool has_input,
                                      ConsumerContext& context) const {
      Store store(tile, context.consumer);
      InputReader</*kStoresInPlace=*/false> input(context.stages, context.consumer);
      CUTLASS_PRAGMA_UNROLL
      for (int index = 0; index < Store::kFragments; ++index) {
        if (index >= tile.fragments()) break;
        Fragment fragment = Fragment::of<kLayout>(accumulators, index);
        CUTLASS_PRAGMA_UNROLL
        for (float& value : fragment.values) value = __fmul_rn(alpha_, value);
        if (has_input) {
          uint8_t* boxes = input.take(2);
          const Fragment c = FragmentCopy::load_float32(boxes, boxes + kStoreTileBytes);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < Fragment::kSize; ++i) fragment[i] = fmaf(beta_, c[i], fragment[i]);
        }
        store.take(index, fragment, params_.output, context);
      }
      input.finish();
      return store;
    }

   private:
    const Float32GradientEpilogue& params_;
    const float alpha_, beta_;
  };
};

template <class Element, TileLayout kLayout>
struct Deferral<Float32GradientEpilogue, Element, kLayout> {
  using Store = Float32Store<kLayout>;
};

}  // namespace jax_cutlass::persistent
