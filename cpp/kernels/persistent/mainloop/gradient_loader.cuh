// Feeds the stages of `a[a_index].T @ b[b_index]`. The work rows run along k: each is a line of every panel.
#pragma once

#include "kernels/arch/tma.cuh"
#include "kernels/persistent/mainloop/loop16.cuh"
#include "kernels/persistent/mainloop/row_copy.cuh"
#include "kernels/persistent/scheduler.cuh"

namespace jax_cutlass::persistent {

struct GradientLoader {
  using Tiles = DepthGroupTiles;
  static constexpr bool kMayBeTall = true, kNeedsBFloat16 = false, kHasSpareRegisters = true;

  RaggedLoad<kPanel> a_boxes, b_boxes;
  IndexedRows a, b;

  CUTLASS_DEVICE bool gathers() const { return a.index || b.index; }
  CUTLASS_DEVICE bool copies() const { return gathers(); }
  CUTLASS_DEVICE int steps(const Tile& tile) const { return tile.steps(); }

  template <class Element, TileLayout kLayout, class Meanwhile>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators, Meanwhile meanwhile) const {
    Loop16<Element, kLayout, false, false>::run(tile, consumer, stages, accumulators, meanwhile);
  }

  template <TileLayout kLayout>
  CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, StageWriter& stages) const {
    using Block = BlockTile<kLayout>;
    using A = Operand<Block::kMaxHeight / kPanel, kPanel>;
    using B = Operand<Block::kColumnPanels, Block::kWide ? kPanel : 2 * kPanel>;
    const A a_side{a_boxes, a, tile.own_first_row(), Block::kRowOperandOffset};
    const B b_side{b_boxes, b, tile.column(0), 0};
    if constexpr (Block::kWide) {
      load_steps(tile, a_side, b_side, stages);
    } else {
      load_steps(tile, b_side, a_side, stages);
    }
  }

 private:
  using PanelCopy = RowCopy<kPassesPerPanel>;

  // These are an operand's rows for a step's 64 lines. A lane holds line `lane` and line `32 + lane`.
  struct Lines {
    int rows[2];

    CUTLASS_DEVICE int of_pass(int pass) const {
      return __shfl_sync(kAllLanes, rows[pass * kLinesPerPass / 32], line_of_pass(pass) % 32);
    }
  };

  // Loads a block's panels of one operand, which start `kSpacing` columns apart.
  template <int kPanels, int kSpacing>
  struct Operand {
    static constexpr int kBytes = kPanels * kPanelBytes;

    const RaggedLoad<kPanel>& box;
    const IndexedRows& matrix;
    int first_column, stage_offset;

    // Lines past the group's end get row 0.
    CUTLASS_DEVICE Lines lines(unsigned k, unsigned k_end) const {
      auto row = [&](unsigned work_row) { return work_row < k_end ? matrix.source(work_row) : 0; };
      return {row(k + lane()), row(k + 32 + lane())};
    }

    CUTLASS_DEVICE void load_by_tma(int k, int rows, uint8_t* stage, int rank, Barrier& barrier) const {
      for_own_panels<kPanels>(rank, [&](int panel, bool multicast) {
        box({first_column + panel * kSpacing, k}, rows, stage + stage_offset + panel * kPanelBytes, barrier, multicast);
      });
    }

    CUTLASS_DEVICE PanelCopy aim(const Lines& lines) const {
      return PanelCopy(matrix, 2 * first_column, [&](int pass) { return lines.of_pass(pass); });
    }

    template <class Live>
    CUTLASS_DEVICE void copy(const PanelCopy& rows, uint8_t* stage, Live live) const {
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        rows.copy(stage + stage_offset + panel * kPanelBytes, 2 * panel * kSpacing, kPanel, live);
      }
    }
  };

  // `own` is the operand that differs between the cluster's blocks, and `common` the one that they share.
  template <class Block, class Own, class Common>
  static CUTLASS_DEVICE void load_steps(const Block& tile, const Own& own, const Common& common, StageWriter& stages) {
    auto load_by_tma = [&](unsigned k, bool own_too, bool common_too) {
      uint8_t* stage = stages.acquire();
      if (cute::elect_one_sync()) {
        const int rows = min(unsigned(kPanel), tile.k_end - k);
        stages.barrier().arrive_expecting(own_too * Own::kBytes + common_too * Common::kBytes);
        if (own_too) own.load_by_tma(k, rows, stage, tile.rank, stages.barrier());
        if (common_too) common.load_by_tma(k, rows, stage, tile.rank, stages.barrier());
      }
      stages.commit();
    };
    const unsigned k_end = tile.k_end;
    unsigned k = tile.k_begin;

    if (!own.matrix.index && !common.matrix.index) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (; k < k_end; k += kPanel) load_by_tma(k, true, true);
      return;
    }

    Lines next = own.lines(k, k_end), after_next = own.lines(k + kPanel, k_end);
    CUTLASS_PRAGMA_NO_UNROLL
    for (; k < k_end; k += kPanel) {
      const Lines lines = next;
      next = after_next;
      after_next = own.lines(k + 2 * kPanel, k_end);

      // A line that is dropped must be zero in both operands, since 0 * NaN is NaN. TMA would bring its data, so such
      // a step is copied by hand. Every warp of both blocks comes to the same verdict.
      const bool common_by_tma =
          __all_sync(kAllLanes, own.matrix.holds(lines.rows[0]) && own.matrix.holds(lines.rows[1])) &&
          !common.matrix.index;
      if (!stages.copies) {
        load_by_tma(k, false, common_by_tma);
        continue;
      }

      const PanelCopy own_rows = own.aim(lines);
      if (common_by_tma && k_end - k >= kPanel) {
        own.copy(own_rows, stages.acquire(), [](int) { return true; });
      } else {
        const Lines common_lines = common.lines(k, k_end);
        auto live_lines = [&](int half) -> uint64_t {
          return __ballot_sync(kAllLanes, k + 32 * half + lane() < k_end && own.matrix.holds(lines.rows[half]) &&
                                              common.matrix.holds(common_lines.rows[half]));
        };
        const uint64_t mask = (live_lines(0) | live_lines(1) << 32) >> line_of_pass(0);
        auto live = [&](int pass) { return mask >> pass * kLinesPerPass & 1; };
        uint8_t* stage = stages.acquire();
        own.copy(own_rows, stage, live);
        if (!common_by_tma) common.copy(common.aim(common_lines), stage, live);
      }
      stages.commit();
    }
  }
};

}  // namespace jax_cutlass::persistent
