// A tile's 16-bit results that leave during the next tile's steps, so that the tensor cores need not wait for TMA.
#pragma once

#include "kernels/persistent/epilogue_io.cuh"

namespace jax_cutlass::persistent {

// A consumer's pieces hold the first half of its patches, and registers the second. All its threads make every call.
template <class Element, TileLayout kLayout>
class Backlog {
 public:
  CUTLASS_DEVICE Backlog() {}

  // Takes `patch(i)` for each of the tile's patches.
  template <class MakePatch>
  CUTLASS_DEVICE Backlog(const BlockTile<kLayout>& tile, ConsumerContext& context, MakePatch patch)
      : next_{tile.own_first_row(), tile.own_rows(), tile.column(context.consumer * kPanels), tile.matrix}, due_(0) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPieceSlots; ++i) {
      const Patch later = patch(kPieceSlots + i);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Patch::kSize; j += 2)
        kept_[i][j / 8].words[j % 8 / 2] = pack<Element>(later[j], later[j + 1]);
    }
    context.pieces.acquire<kPieceSlots>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPieceSlots; ++i) context.copy.store<Element>(patch(i), context.pieces[i]);
  }

  CUTLASS_DEVICE void at_step(int step, const Output& output, ConsumerContext& context) {
    if (step == due_) send_half(output, context);
  }

  CUTLASS_DEVICE void flush(const Output& output, ConsumerContext& context) {
    CUTLASS_PRAGMA_NO_UNROLL
    while (due_ >= 0) send_half(output, context);
  }

 private:
  static constexpr int kSecondHalfStep = 2;  // By then TMA has read the first.
  static constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
  static constexpr int kHalfRows = kPieceSlots / kPanels * kPieceRows;
  static_assert(2 * kPieceSlots * Patch::kSize == kAccumulators);

  CUTLASS_DEVICE void send_half(const Output& output, ConsumerContext& context) {
    PieceWriter& pieces = context.pieces;
    if (due_ > 0) {
      pieces.acquire<kPieceSlots>();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPieceSlots; ++i) {
        for (int half : {0, 1}) context.copy.store(kept_[i][half], pieces[i], half);
      }
    }
    pieces.publish<kPieceSlots>([&](int i, uint8_t* data) {
      const int row = i / kPanels * kPieceRows, column = next_.first_column + i % kPanels * kPanel;
      output.store({next_.first_row + row, min(next_.rows - row, kPieceRows), column, next_.matrix}, data);
    });
    __syncwarp();
    next_.first_row += kHalfRows, next_.rows -= kHalfRows;
    due_ = due_ == 0 && next_.rows > 0 ? kSecondHalfStep : -1;
  }

  HalfPatch<Element> kept_[kPieceSlots][2] = {};
  Piece next_ = {};  // With all the rows that are left
  int due_ = -1;     // The step at which the next half is sent
};

}  // namespace jax_cutlass::persistent
