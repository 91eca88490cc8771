// Adds an adapter's update, `update_rows @ update_factor[group]`, to a tile, as further steps along k.
//
// The steps are 16-bit whatever the weights are. They follow the main loop, which has applied its scales by then.
#pragma once

#include "kernels/arch/wgmma.cuh"

#include "kernels/arch/tma.cuh"
#include "kernels/persistent/pipeline.cuh"
#include "kernels/product.h"

namespace jax_cutlass::persistent {

// These return which of two weights a panel comes from, and its first column there.
CUTLASS_DEVICE int panel_source(int panel, int part, bool gated) { return gated ? panel % 2 : part; }

template <TileLayout kLayout>
CUTLASS_DEVICE int panel_column(const BlockTile<kLayout>& tile, int panel, bool gated) {
  return gated ? tile.gated_column(panel) : tile.column(panel);
}

// Multiplies a stage's first `slices`, of which there is at least one, into `kCount` sums, and waits for them.
template <int kCount, class Start>
CUTLASS_DEVICE void multiply_slices(int slices, float* sums, Start start) {
  pin<kCount>(sums);
  int slice = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  do {
    cute::warpgroup_arrive();
    start(slice);
    cute::warpgroup_commit_batch();
  } while (++slice < slices);
  cute::warpgroup_wait<0>();
  pin<kCount>(sums);
}

// A main loop that takes an update names one of the next two as its `UpdateMma`, by the layout of its accumulators.
// Both multiply the tallest tile, since a few slices do not repay a loop for each height.
struct SwappedUpdateMma {
  template <class Element, TileLayout kLayout, class Loop>
  static CUTLASS_DEVICE void add(const Loop&, const BlockTile<kLayout>&, int consumer, uint32_t stage, int slices,
                                 Accumulators& accumulators) {
    using Block = BlockTile<kLayout>;
    using Columns = OperandDescriptor<false>;
    using Rows = OperandDescriptor<true>;
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<Block::kMaxHeight>, cute::Int<kSlice>>;
    using Mma =
        decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape, Columns::kMajor, Rows::kMajor>());
    multiply_slices<kAccumulators>(slices, accumulators, [&](int slice) {
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < Block::kPanelsPerConsumer; ++panel) {
        wgmma<Mma, Block::kMaxHeight>(
            accumulators + panel * kAccumulators / Block::kPanelsPerConsumer, true,
            Columns::at(stage + (consumer * Block::kPanelsPerConsumer + panel) * kPanelBytes, slice),
            Rows::at(stage + Block::kRowOperandOffset, slice));
      }
    });
  }
};

// As in that main loop, wgmma fills a second set of accumulators. Tying the first set's registers to it would spill.
struct UnswappedUpdateMma {
  template <class Element, TileLayout kLayout, class Loop>
  static CUTLASS_DEVICE void add(const Loop& loop, const WideTile& tile, int consumer, uint32_t stage, int slices,
                                 Accumulators& accumulators) {
    using Rows = OperandDescriptor<true>;
    using Columns = OperandDescriptor<false>;
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<2 * kPanel>, cute::Int<kSlice>>;
    using Mma =
        decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape, Rows::kMajor, Columns::kMajor>());
    constexpr int kCount = kAccumulators / 2;
    const typename Loop::Share share(tile, consumer, loop.columns, loop.values.gated);
    float fresh[kCount] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t rows = stage + WideTile::kRowOperandOffset + (half | share.first_half) * kPanelBytes;
      multiply_slices<kCount>(slices, fresh, [&](int slice) {
        wgmma<Mma, 2 * kPanel>(fresh, slice > 0, Rows::at(rows, slice),
                               Columns::at(stage + share.first_panel * kPanelBytes, slice));
      });
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) accumulators[half * kCount + i] += fresh[i];
    }
  }
};

class Update {
 public:
  explicit Update(const Product& product) : gated_(product.has_halves()) {
    if (product.update_rows.size() == 0 || product.update_factor.size() == 0) return;
    require(product.out.matrices() == 1, "a product with an update cannot split k");
    const MatrixView factor = MatrixView::of(product.update_factor);
    slices_ = ceil_div(factor.rows, kSlice);
    lines_ = std::min(slices_ * kSlice, kPanel);
    rows_ = make_tensor_map(MatrixView::of(product.update_rows), kPanel);
    for (int half : {0, 1}) {
      halves_[half] =
          make_tensor_map(factor.column_range(gated_ * half * product.columns(), product.columns()), lines_);
    }
  }

  CUTLASS_DEVICE int steps() const { return unsigned(slices_ + kSlicesPerStep - 1) / kSlicesPerStep; }

  // All the producer warps that take part in the tile's stages call this.
  template <TileLayout kLayout>
  CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, StageWriter& stages) const {
    using Block = BlockTile<kLayout>;
    constexpr int kRowPanels = Block::kMaxHeight / kPanel;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int depth = 0; depth < slices_ * kSlice; depth += kPanel) {
      uint8_t* stage = stages.acquire();
      if (!stages.copies && cute::elect_one_sync()) {
        Barrier& barrier = stages.barrier();
        for_own_panels<Block::kColumnPanels>(tile.rank, [&](int panel, bool multicast) {
          tma_load(halves_[panel % 2], {panel_column(tile, panel, gated_), depth, tile.group},
                   stage + panel * kPanelBytes, barrier, multicast);
        });
        for_own_panels<kRowPanels>(tile.rank, [&](int panel, bool multicast) {
          tma_load(rows_, {depth, tile.own_first_row() + panel * kPanel},
                   stage + Block::kRowOperandOffset + panel * kPanelBytes, barrier, multicast);
        });
        barrier.arrive_expecting(Block::kColumnPanels * lines_ * kLineBytes + kRowPanels * kPanelBytes);
      }
      __syncwarp();
      stages.commit();
    }
  }

  // If the main loop has held its last stage for the epilogue, this holds its own last one instead.
  template <class Element, TileLayout kLayout, class Loop>
  CUTLASS_DEVICE void add(const Loop& loop, const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                          Accumulators& accumulators) const {
    if (slices_ == 0) return;
    constexpr bool kMayHold = std::is_same_v<typename Loop::UpdateMma, UnswappedUpdateMma>;
    const bool holds = kMayHold && stages.held >= 0;
    if constexpr (kMayHold) stages.release_held();
    int left = slices_;
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      const uint32_t stage = ptx::shared_address(stages.wait());
      Loop::UpdateMma::template add<Element, kLayout>(loop, tile, consumer, stage, min(left, kSlicesPerStep),
                                                      accumulators);
      left -= kSlicesPerStep;
      stages.release(0, left > 0 || !holds);
      __syncwarp();
    } while (left > 0);
    if (holds) stages.hold();
  }

 private:
  CUtensorMap rows_{}, halves_[2]{};  // Without halves, both describe all of the factor.
  int slices_ = 0, lines_ = 0;        // A box of the factor has so many lines.
  bool gated_;
};

// This stands for the update of a main loop that takes none.
struct NoUpdate {
  explicit NoUpdate(const Product& product) { require(!product.update_rows, "this main loop takes no update"); }
};

}  // namespace jax_cutlass::persistent
