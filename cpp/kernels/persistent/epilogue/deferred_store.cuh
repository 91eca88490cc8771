// Stores a tile's 16-bit results during the next tile's steps, so that the tensor cores need not wait for TMA.
#pragma once

#include "kernels/persistent/epilogue/io.cuh"

namespace jax_cutlass::persistent {

// A consumer's store tiles hold the first half of its fragments, and registers the second. All its threads make every
// call.
template <class Element, TileLayout kLayout>
class DeferredStore {
 public:
  CUTLASS_DEVICE DeferredStore() {}

  // Takes `fragment(i)` for each of the tile's fragments.
  template <class MakePatch>
  CUTLASS_DEVICE DeferredStore(const BlockTile<kLayout>& tile, ConsumerContext& context, MakePatch fragment)
      : next_{tile.own_first_row(), tile.own_rows(), tile.column(context.consumer * kPanels), tile.matrix}, due_(0) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kStoreSlots; ++i) {
      const Fragment later = fragment(kStoreSlots + i);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Fragment::kSize; j += 2)
        kept_[i][j / 8].words[j % 8 / 2] = pack<Element>(later[j], later[j + 1]);
    }
    context.store_tiles.acquire<kStoreSlots>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kStoreSlots; ++i) context.copy.store<Element>(fragment(i), context.store_tiles[i]);
  }

  CUTLASS_DEVICE void at_step(int step, const Output& output, ConsumerContext& context) {
    if (step == due_) send_half(output, context);
  }

  CUTLASS_DEVICE void flush(const Output& output, ConsumerContext& context) {
    CUTLASS_PRAGMA_NO_UNROLL
    while (due_ >= 0) send_half(output, context);
  }

 private:
  static constexpr int kSecondHalfStep = 2;  // By then TMA has read the first half.
  static constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
  static constexpr int kHalfRows = kStoreSlots / kPanels * kStoreTileRows;
  static_assert(2 * kStoreSlots * Fragment::kSize == kAccumulators);

  CUTLASS_DEVICE void send_half(const Output& output, ConsumerContext& context) {
    StoreTileWriter& store_tiles = context.store_tiles;
    if (due_ > 0) {
      store_tiles.acquire<kStoreSlots>();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kStoreSlots; ++i) {
        for (int half : {0, 1}) context.copy.store(kept_[i][half], store_tiles[i], half);
      }
    }
    store_tiles.publish<kStoreSlots>([&](int i, uint8_t* data) {
      const int row = i / kPanels * kStoreTileRows, column = next_.first_column + i % kPanels * kPanel;
      output.store({next_.first_row + row, min(next_.rows - row, kStoreTileRows), column, next_.matrix}, data);
    });
    __syncwarp();
    next_.first_row += kHalfRows, next_.rows -= kHalfRows;
    due_ = due_ == 0 && next_.rows > 0 ? kSecondHalfStep : -1;
  }

  HalfFragment<Element> kept_[kStoreSlots][2] = {};
  StoreTile next_ = {};  // Its `rows` counts all the rows that are left.
  int due_ = -1;         // The next half is sent at this step.
};

}  // namespace jax_cutlass::persistent
