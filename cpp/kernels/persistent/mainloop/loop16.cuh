// Multiplies a tile's stages of 16-bit operands with wgmma, for W16A16 products and weight gradients.
#pragma once

#include "kernels/arch/wgmma.cuh"

#include "kernels/persistent/mainloop/mainloop.cuh"

namespace jax_cutlass::persistent {

template <class Element, TileLayout kLayout, bool kColumnsKMajor, bool kRowsKMajor>
struct Loop16 {
  using Block = BlockTile<kLayout>;
  using Columns = OperandDescriptor<kColumnsKMajor>;
  using Rows = OperandDescriptor<kRowsKMajor>;

  // `tile` has at least one slice. `meanwhile(step)` is called for each whole step, while that is in flight.
  template <class Meanwhile>
  static CUTLASS_DEVICE void run(const Block& tile, int consumer, StageReader& stages, Accumulators& accumulators,
                                 Meanwhile meanwhile) {
    with_height<kMaxRowUnits>(tile, [&]<int kHeight>() {
      // A product's tall tiles leave out half a unit if they can. Short ones wait for their weights anyway.
      if constexpr (constexpr int kLess = kHeight - Block::kHeightPerUnit / 2;
                    kRowsKMajor && 2 * kLess > Block::kMaxHeight) {
        if (tile.share() == kLess) return loop<kLess>(tile.slices, consumer, stages, accumulators, meanwhile);
      }
      loop<kHeight>(tile.slices, consumer, stages, accumulators, meanwhile);
    });
  }

 private:
  template <int kHeight, class Meanwhile>
  static CUTLASS_DEVICE void loop(int slices, int consumer, StageReader& stages, Accumulators& accumulators,
                                  Meanwhile meanwhile) {
    // The outer loop runs twice for a consumer that a `Stagger` holds back, and otherwise once.
    const int whole_steps = slices / kSlicesPerStep;
    const bool staggers = stages.stagger.suits(whole_steps);
    int step = 0, end = whole_steps - (staggers && consumer > 0 ? stages.stagger.lead : 0);
    CUTLASS_PRAGMA_NO_UNROLL
    while (step < whole_steps) {
      const int first = step;
      pin_panels<kHeight>(accumulators);
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        // 1. Wait for the stage, and start a wgmma for each of its slices.
        const uint32_t stage = ptx::shared_address(stages.wait());
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int slice = 0; slice < kSlicesPerStep; ++slice) {
          multiply<kHeight>(stage, consumer, slice, step > 0 || slice > 0, accumulators);
        }
        cute::warpgroup_commit_batch();
        // 2. Release the stage before. This step stays in flight, so that the tensor cores have work while the next one
        // is waited for.
        cute::warpgroup_wait<1>();
        stages.release(1, step > first && !stages.early_release);
        meanwhile(step);
        // Without this, a late stage would also hold back the load that takes this one's place.
        if (stages.early_release) {
          cute::warpgroup_wait<0>();
          stages.release();
        }
      } while (++step < end);

      // 3. Drain the wgmmas. The first consumer lets the second go on to the tile's last steps.
      if (staggers && consumer == 0 && lane() == 0) stages.shared.leader_done.arrive();
      __syncwarp();
      drain<kHeight>(stages, accumulators, !stages.early_release);
      if (step < whole_steps) stages.shared.leader_done.wait(stages.stagger.count++);
      end = whole_steps;
    }

    // 4. Multiply the slices of a last, partial step.
    if (const int last_slices = slices % kSlicesPerStep) {
      const uint32_t stage = ptx::shared_address(stages.wait());
      pin_panels<kHeight>(accumulators);
      int slice = 0;
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        cute::warpgroup_arrive();
        multiply<kHeight>(stage, consumer, slice, whole_steps > 0 || slice > 0, accumulators);
        cute::warpgroup_commit_batch();
      } while (++slice < last_slices);
      drain<kHeight>(stages, accumulators);
    }
  }

  template <int kHeight>
  static CUTLASS_DEVICE void drain(StageReader& stages, Accumulators& accumulators, bool releases = true) {
    cute::warpgroup_wait<0>();
    pin_panels<kHeight>(accumulators);
    stages.release(0, releases);
  }

  template <int kHeight>
  static CUTLASS_DEVICE void pin_panels(Accumulators& accumulators) {
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kAccumulators; first += kAccumulators / Block::kPanelsPerConsumer)
      pin<kHeight / 2>(accumulators + first);
  }

  template <int kHeight>
  static CUTLASS_DEVICE void multiply(uint32_t stage, int consumer, int slice, bool adds, Accumulators& accumulators) {
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<kSlice>>;
    using Mma =
        decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape, Columns::kMajor, Rows::kMajor>());
    const uint64_t rows = Rows::at(stage + Block::kRowOperandOffset, slice);
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < Block::kPanelsPerConsumer; ++panel) {
      const uint64_t columns = Columns::at(stage + (consumer * Block::kPanelsPerConsumer + panel) * kPanelBytes, slice);
      wgmma<Mma, kHeight>(accumulators + panel * kAccumulators / Block::kPanelsPerConsumer, adds, columns, rows);
    }
  }
};

}  // namespace jax_cutlass::persistent
