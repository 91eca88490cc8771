// This epilogue writes a weight gradient in float32: `alpha * accumulators + beta * c`.
//
// If `out` is `c` and `beta` is 1, TMA adds the tile to it in L2. Each element has one writer, so the sums repeat.
// Otherwise `c` comes through the stages, unless `beta` is 0.
#pragma once

#include "kernels/persistent/epilogue/epilogue.cuh"

namespace jax_cutlass::persistent {

// Tiles must be a multiple of this tall, so that no store tile spans both blocks of a cluster. TMA clips the last one.
constexpr int kFloat32RowUnit = kClusterSize * kStoreTileRows;

struct Float32Output {
  CUtensorMap map;
  uint64_t eviction;
};

// Sends a consumer's fragments to the output. Registers keep the last ones until the next tile's steps have begun.
template <TileLayout kLayout>
class Float32Store {
 public:
  static constexpr int kFragments = kAccumulators / Fragment::kSize, kKept = kStoreSlots / 2;

  CUTLASS_DEVICE Float32Store() {}
  CUTLASS_DEVICE Float32Store(const BlockTile<kLayout>& tile, int consumer, bool adds)
      : first_{tile.column(consumer * kPanels), tile.own_first_row(), tile.matrix}, adds_(adds) {}

  // Takes the tile's fragments in order. `index` must be a constant.
  CUTLASS_DEVICE void take(int index, const Fragment& fragment, const Float32Output& output, ConsumerContext& context) {
    if (index < kFragments - kKept) return send<1>(index, &fragment, output, context);
    kept_[index - (kFragments - kKept)] = fragment;
    due_ = kKeptStep;
  }

  CUTLASS_DEVICE void at_step(int step, const Float32Output& output, ConsumerContext& context) {
    if (step == due_) flush(output, context);
  }

  CUTLASS_DEVICE void flush(const Float32Output& output, ConsumerContext& context) {
    if (due_ >= 0) send<kKept>(kFragments - kKept, kept_, output, context);
    due_ = -1;
  }

  // Returns where half `part` of fragment `index` goes.
  CUTLASS_DEVICE Corner corner(int index, int part) const {
    return {first_.column + index % kPanels * kPanel + part * kPanel / 2, first_.row + index / kPanels * kStoreTileRows,
            first_.matrix};
  }

 private:
  static constexpr int kKeptStep = 3;  // By then TMA has read the others.
  static constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
  static_assert(kKept == kFloat32RowUnit / kStoreTileRows, "a tile has all of the kept fragments, or none");

  template <int kCount>
  CUTLASS_DEVICE void send(int first, const Fragment* fragments, const Float32Output& output,
                           ConsumerContext& context) const {
    StoreTileWriter& store_tiles = context.store_tiles;
    store_tiles.acquire<2 * kCount>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i)
      FragmentCopy::store_float32(fragments[i], store_tiles[2 * i], store_tiles[2 * i + 1]);
    store_tiles.publish<2 * kCount>([&](int i, uint8_t* data) {
      const Corner at = corner(first + i / 2, i % 2);
      adds_ ? tma_add(output.map, at, data, output.eviction) : tma_store(output.map, at, data, output.eviction);
    });
    __syncwarp();
  }

  Fragment kept_[kKept] = {};
  Corner first_ = {};
  bool adds_ = false;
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
  Float32Output output;
  const float *alpha, *beta;
  int columns;
  bool out_is_c, prefetches;

  CUTLASS_DEVICE float scale_of_c() const { return input.boxes.parts > 0 ? value_or(beta, 1.f) : 0.f; }
  CUTLASS_DEVICE bool adds_in_place(float scale) const { return out_is_c && scale == 1; }

  // With `beta == 0`, `c` is not read: it may hold NaN.
  CUTLASS_DEVICE bool has_input() const { return scale_of_c() != 0 && !adds_in_place(scale_of_c()); }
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
    CUTLASS_DEVICE ForTile(const Float32GradientEpilogue& params, const Block& tile, int consumer)
        : params_(params), alpha_(tile.slices > 0 ? value_or(params.alpha, 1.f) : 0.f), beta_(params.scale_of_c()) {
      if (!params.prefetches || uniform(Fragment::warp()) != 1) return;
      if (params.out_is_c && beta_ != 0 && tile.slices > 0 && cute::elect_one_sync()) {
        const Store store(tile, consumer, false);
        CUTLASS_PRAGMA_NO_UNROLL
        for (int i = 0; i < 2 * tile.fragments(); ++i) tma_prefetch(params.output.map, store.corner(i / 2, i % 2));
      }
      __syncwarp();
    }

    CUTLASS_DEVICE void finish(const Block& tile, const Accumulators& accumulators, bool has_input,
                               ConsumerContext& context) const {
      finish_later(tile, accumulators, has_input, context).flush(params_.output, context);
    }

    CUTLASS_DEVICE Store finish_later(const Block& tile, const Accumulators& accumulators, bool has_input,
                                      ConsumerContext& context) const {
      const bool adds = uniform(params_.adds_in_place(beta_));
      const int fragments = adds && tile.slices == 0 ? 0 : tile.fragments();
      Store store(tile, context.consumer, adds);
      InputReader</*kStoresInPlace=*/false> input(context.stages, context.consumer);
      CUTLASS_PRAGMA_UNROLL
      for (int index = 0; index < Store::kFragments; ++index) {
        if (index >= fragments) break;
        Fragment fragment = Fragment::of<kLayout>(accumulators, index);
        // The product is rounded before it is added, as it is for TMA, so that both ways give the same sum.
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
