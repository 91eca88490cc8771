// Holds the parts that epilogues are built from: a factor for each row, a bias, and an input that comes through the
// stages.
#pragma once

#include "kernels/epilogue_math.cuh"
#include "kernels/persistent/epilogue/store.cuh"

namespace jax_cutlass::persistent {

// Holds a number for each row of a consumer's tile. It is fetched before a main loop that has room for it, which hides
// the wait, and is shared after it.
template <TileLayout kLayout>
struct RowFactors {
  static constexpr int kPerThread = BlockTile<kLayout>::kMaxHeight / kWarpgroup;
  float fetched[kPerThread];

  static CUTLASS_DEVICE int row(int i) { return i * kWarpgroup + threadIdx.x % kWarpgroup; }

  // Shares the factors if any thread `needs` them, and tells whether one did.
  CUTLASS_DEVICE bool share(SharedStorage& shared, int consumer, bool needs) const {
    // This barrier also waits for the readers of the last tile's factors.
    if (!ptx::sync_any(1 + consumer, kWarpgroup, needs)) return false;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPerThread; ++i) shared.row_factors[consumer][row(i)] = fetched[i];
    ptx::sync(1 + consumer, kWarpgroup);
    return true;
  }

  // Reads the factors of this thread's rows of the fragment that starts at `first_row` of the tile.
  static CUTLASS_DEVICE void read(SharedStorage& shared, int consumer, int first_row,
                                  float (&factors)[Fragment::kOwnRows]) {
    CUTLASS_PRAGMA_UNROLL
    for (int own = 0; own < Fragment::kOwnRows; own += 2) {
      const float2 pair = *reinterpret_cast<float2*>(&shared.row_factors[consumer][first_row + Fragment::row(own)]);
      factors[own] = pair.x;
      factors[own + 1] = pair.y;
    }
  }
};

// Holds the bias of this thread's two columns of a panel.
struct PanelBias {
  float values[2] = {};

  // The panel starts at `first_column` of a bias row that starts at element `start` and is `columns` long.
  template <class Element>
  CUTLASS_DEVICE void fetch(const FloatArray& bias, int64_t start, int first_column, int columns) {
    CUTLASS_PRAGMA_UNROLL
    for (int own = 0; own < 2; ++own) {
      const int column = first_column + Fragment::column(own);
      if (column < columns) values[own] = bias.load<Element>(start + column);
    }
  }

  CUTLASS_DEVICE void add_to(Fragment& fragment) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kSize; ++i) {
      fragment[i] = scale_and_bias(fragment[i], {.bias = values[Fragment::own_column(i)]});
    }
  }
};

// Loads a tensor that an epilogue reads. It follows the tile's operands through the ring in boxes the size of a store
// tile, in stages for each consumer by turns.
struct EpilogueInput {
  static constexpr int kStoreTilesPerStage = 8;

  CUtensorMap map;
  int parts;                        // A fragment takes so many boxes.
  int part_columns, part_matrices;  // These lead from one part to the next.

  EpilogueInput() = default;
  explicit EpilogueInput(const MatrixView& view)
      : map(make_tensor_map(view, kStoreTileRows)),
        parts(view.element_bytes == 4 ? 2 : view.matrices),
        part_columns(view.element_bytes == 4 ? kPanel / 2 : 0),
        part_matrices(view.element_bytes == 4 ? 0 : 1) {}

  template <TileLayout kLayout>
  CUTLASS_DEVICE int store_tiles(const BlockTile<kLayout>& tile) const {
    return tile.fragments() * parts;
  }

  template <TileLayout kLayout>
  CUTLASS_DEVICE Corner corner(const BlockTile<kLayout>& tile, int consumer, int store_tile) const {
    constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
    const int part = store_tile & (parts - 1), fragment = store_tile >> (parts - 1);
    return {tile.column(consumer * kPanels + fragment % kPanels) + part * part_columns,
            tile.own_first_row() + fragment / kPanels * kStoreTileRows, part * part_matrices};
  }

  // The producer warps call this.
  template <TileLayout kLayout>
  CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, StageWriter& stages) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < store_tiles(tile); first += kStoreTilesPerStage) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        uint8_t* stage = stages.acquire();
        if (!stages.copies && cute::elect_one_sync()) {
          const int count = min(kStoreTilesPerStage, store_tiles(tile) - first);
          stages.barrier().arrive_expecting(count * kStoreTileBytes);
          CUTLASS_PRAGMA_NO_UNROLL
          for (int i = 0; i < count; ++i) {
            tma_load(map, corner(tile, consumer, first + i), stage + i * kStoreTileBytes, stages.barrier());
          }
        }
        stages.commit();
      }
    }
  }
};

// This is a consumer's side of an `EpilogueInput`, for one tile. It must take all the boxes, or none if there is no
// input. With `kStoresInPlace`, it may overwrite them and have TMA store them from there.
template <bool kStoresInPlace>
class InputReader {
 public:
  CUTLASS_DEVICE InputReader(StageReader& stages, int consumer) : stages_(stages), consumer_(consumer) {}

  // Returns the first of the next `count` boxes, which are adjacent. The earlier ones must be done with.
  CUTLASS_DEVICE uint8_t* take(int count) {
    const int in_stage = taken_ % EpilogueInput::kStoreTilesPerStage;
    if (in_stage == 0) {
      finish();
      stages_.skip(consumer_);
      stage_ = stages_.wait();
    }
    taken_ += count;
    return stage_ + in_stage * kStoreTileBytes;
  }

  CUTLASS_DEVICE void finish() {
    if (taken_ == 0) return;
    if constexpr (kStoresInPlace) StoreTileWriter::drain();
    ptx::fence_async_proxy();  // Without this, TMA's next write could overtake the reads.
    __syncwarp();
    stages_.release();
    stages_.skip(kConsumers - 1 - consumer_);
  }

 private:
  StageReader& stages_;
  const int consumer_;
  int taken_ = 0;
  uint8_t* stage_ = nullptr;
};

// A consumer hands this to an epilogue.
struct ConsumerContext {
  SharedStorage& shared;
  int consumer;
  StageReader stages;
  StoreTileWriter store_tiles;
  FragmentCopy copy;
};

}  // namespace jax_cutlass::persistent
