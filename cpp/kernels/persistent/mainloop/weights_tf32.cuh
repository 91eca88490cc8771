// This is the TF32 main loop, for float32 weights in either order. A step is 32 deep, and a slice 8.
//
// wgmma cannot transpose TF32 in shared memory, so it takes the weights from registers. It would also drop the low bits
// of both factors, so TMA rounds what it loads. Gathered rows do not pass through TMA, and must come rounded.
#pragma once

#include "kernels/arch/wgmma.cuh"

#include "kernels/persistent/mainloop/product_loader.cuh"

namespace jax_cutlass::persistent {

struct WeightsTf32 {
  static constexpr bool kMayBeTall = false, kNeedsBFloat16 = false, kSkipsPanels = false;
  static constexpr bool kHasSpareRegisters = false, kCopiesScales = false;
  static constexpr int kRowUnits = kMaxRowUnits, kRowGrain = kRowUnit;
  static constexpr int kWords = 2, kPanels = WideTile::kPanelsPerConsumer;

  // A box is 32 x 32, so that a panel is two boxes in either order: of its first 32 columns, and of the others.
  static constexpr int kBox = kLineBytes / sizeof(float), kBoxBytes = kBox * kLineBytes;

  CUtensorMap boxes[2];
  bool gated;  // If so, the second weight is the up half, which fills the odd panels.
  bool k_major;

  WeightsTf32(const Product& product, TileLayout) : gated(product.has_halves()), k_major(product.transpose_w) {
    const auto [first, second] = float_weights(product);
    boxes[0] = make_factor_map(first, kBox);
    boxes[1] = make_factor_map(second, kBox);
  }

  class Feeder {
   public:
    static constexpr int kBatchSteps = 1;

    CUTLASS_DEVICE Feeder(const WeightsTf32& weights, const Tile&, const IndexedRows&, int part, int)
        : weights_(weights), part_(part) {}

    CUTLASS_DEVICE int bytes(const WideTile&) const { return WideTile::kColumnPanels * kPanelBytes; }

    CUTLASS_DEVICE void load(const WideTile& tile, int step, uint8_t* stage, Barrier& barrier) const {
      for_own_panels<WideTile::kColumnPanels>(tile.rank, [&](int panel, bool multicast) {
        CUTLASS_PRAGMA_UNROLL
        for (int box = 0; box < 2; ++box) {
          const int column = panel_column(tile, panel, weights_.gated) + box * kBox, depth = step * kBox;
          const Corner at = weights_.k_major ? Corner{depth, column, tile.group} : Corner{column, depth, tile.group};
          tma_load(weights_.boxes[panel_source(panel, part_, weights_.gated)], at,
                   stage + panel * kPanelBytes + box * kBoxBytes, barrier, multicast);
        }
      });
    }

    CUTLASS_DEVICE void begin_batch(int) const {}
    CUTLASS_DEVICE void write(int, SharedStorage&, int) const {}

   private:
    const WeightsTf32& weights_;
    const int part_;
  };

  // A consumer waits for each step's wgmmas before it reads the next weights. The other has the tensor cores meanwhile.
  template <class Element>
  CUTLASS_DEVICE void multiply(const WideTile& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators) const {
    const FragmentReader reader(k_major, consumer);
    with_height<kRowUnits, /*kFewestUnits=*/2>(tile, [&]<int kHeight>() {
      int step = 0;
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        const uint8_t* stage = stages.wait();
        uint32_t weights[kSlicesPerStep][kPanels][4];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSlicesPerStep * kPanels; ++i)
          reader.read(stage, i / kPanels, i % kPanels, weights[i / kPanels][i % kPanels]);
        pin_panels<kHeight>(accumulators);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSlicesPerStep * kPanels; ++i) {
          using Tf32 = cutlass::tfloat32_t;
          using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<kSlice / 2>>;
          using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Tf32, Tf32, float, Shape>());
          const int slice = i / kPanels, panel = i % kPanels;
          const uint32_t (&a)[4] = weights[slice][panel];
          wgmma<Mma, kHeight>(
              accumulators + panel * kAccumulators / kPanels, step > 0 || slice > 0, a[0], a[1], a[2], a[3],
              OperandDescriptor<true>::at(ptx::shared_address(stage) + WideTile::kRowOperandOffset, slice));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        pin_panels<kHeight>(accumulators);
        stages.release();
      } while (++step < tile.steps());
    });
  }

 private:
  template <int kHeight>
  static CUTLASS_DEVICE void pin_panels(Accumulators& accumulators) {
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) pin<kHeight / 2>(accumulators + panel * kAccumulators / kPanels);
  }

  // Reads a warp's A fragments a word at a time. A lane has the columns `lane / 4` and 8 after it, at the depths
  // `lane % 4` and 4 after it. Where a line is one k, the upper half of the warp takes those depths in the other order,
  // since it would otherwise meet the lower half's banks.
  class FragmentReader {
   public:
    CUTLASS_DEVICE FragmentReader(bool k_major, int consumer)
        : swaps_(!k_major && lane() >= 16), slice_bits_(k_major ? kSlice * 2 : kSlice / 2 * kLineBytes) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int column = threadIdx.x / 32 % kWarpsPerWarpgroup * 16 + i % 2 * 8 + lane() / 4;
        const int depth = (i / 2 ^ swaps_) * 4 + lane() % 4;
        const int line = k_major ? column % kBox : depth, along = k_major ? depth : column % kBox;
        offsets_[i] =
            consumer * kPanels * kPanelBytes + column / kBox * kBoxBytes + swizzled(line, along / 4) + along % 4 * 4;
      }
    }

    CUTLASS_DEVICE void read(const uint8_t* stage, int slice, int panel, uint32_t (&a)[4]) const {
      uint32_t words[4];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        words[i] =
            *reinterpret_cast<const uint32_t*>(stage + (offsets_[i] ^ slice * slice_bits_) + panel * kPanelBytes);
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        a[i] = swaps_ ? words[i ^ 2] : words[i];
        cute::warpgroup_fence_operand(a[i]);
      }
    }

   private:
    const bool swaps_;
    const int slice_bits_;  // Under the swizzle, a slice's number flips bits of an offset, from this one up.
    int offsets_[4];
  };
};

}  // namespace jax_cutlass::persistent
