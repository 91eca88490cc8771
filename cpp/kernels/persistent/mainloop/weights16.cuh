// This is the W16A16 main loop, for weights of the same type as `x`, in either order.
#pragma once

#include "kernels/persistent/mainloop/loop16.cuh"
#include "kernels/persistent/mainloop/product_loader.cuh"

namespace jax_cutlass::persistent {

struct Weights16 {
  static constexpr bool kMayBeTall = true, kNeedsBFloat16 = false, kSkipsPanels = false;
  static constexpr bool kHasSpareRegisters = true, kCopiesScales = false;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kRowUnit / 2;
  using UpdateMma = SwappedUpdateMma;

  CUtensorMap boxes[2];
  bool gated;  // If so, the second weight is the up half, which fills the odd panels.
  bool k_major;

  Weights16(const Product& product, TileLayout) : gated(product.has_halves()), k_major(product.transpose_w) {
    const auto [first, second] = float_weights(product);
    boxes[0] = make_tensor_map(first, kPanel);
    boxes[1] = make_tensor_map(second, kPanel);
  }

  class Feeder {
   public:
    static constexpr int kBatchSteps = 1;

    CUTLASS_DEVICE Feeder(const Weights16& weights, const Tile&, const IndexedRows&, int part, int)
        : weights_(weights), part_(part) {}

    template <TileLayout kLayout>
    CUTLASS_DEVICE int bytes(const BlockTile<kLayout>& tile) const {
      return tile.kColumnPanels * kPanelBytes;
    }

    template <TileLayout kLayout>
    CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, int step, uint8_t* stage, Barrier& barrier,
                             int panels = INT_MAX) const {
      for_own_panels<BlockTile<kLayout>::kColumnPanels>(tile.rank, [&](int panel, bool multicast) {
        if (panel >= panels) return;
        const int column = panel_column(tile, panel, weights_.gated), depth = step * kPanel;
        const Corner corner = weights_.k_major ? Corner{depth, column, tile.group} : Corner{column, depth, tile.group};
        tma_load(weights_.boxes[panel_source(panel, part_, weights_.gated)], corner, stage + panel * kPanelBytes,
                 barrier, multicast);
      });
    }

    CUTLASS_DEVICE void begin_batch(int) const {}
    CUTLASS_DEVICE void write(int, SharedStorage&, int) const {}

   private:
    const Weights16& weights_;
    const int part_;
  };

  template <class Element, TileLayout kLayout, class Meanwhile = DoNothing>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators, Meanwhile meanwhile = {}) const {
    if (k_major) {
      Loop16<Element, kLayout, true, true>::run(tile, consumer, stages, accumulators, meanwhile);
    } else {
      Loop16<Element, kLayout, false, true>::run(tile, consumer, stages, accumulators, meanwhile);
    }
  }
};

}  // namespace jax_cutlass::persistent
