// Feeds the stages of `x[gather] @ w[group]`, for any recipe.
//
// The main loop loads the mainloop, and this loads `x`. Lengths along k count 16-bit words of `x`, whatever they hold.
#pragma once

#include "kernels/arch/tma.cuh"
#include "kernels/persistent/mainloop/mainloop.cuh"
#include "kernels/persistent/mainloop/update.cuh"
#include "kernels/persistent/scheduler.cuh"

namespace jax_cutlass::persistent {

// Returns a float weight, with its up half or its second part along k.
inline std::pair<MatrixView, MatrixView> float_weights(const Product& product) {
  const MatrixView w = MatrixView::of(product.w.values);
  const bool joined = product.has_joined_halves();
  const int columns = product.columns();
  if (joined && !product.transpose_w) return {w.column_range(0, columns), w.column_range(columns, columns)};
  return row_halves(w, MatrixView::of(product.second_w().values), joined, columns);
}

template <IsMainloop Mainloop>
struct ProductLoader {
  using Tiles = RowGroupTiles<Mainloop::kRowGrain>;
  static constexpr bool kIsFp4InFloat16 = IsFp4InFloat16<Mainloop>;
  static constexpr bool kMayBeTall = Mainloop::kMayBeTall, kNeedsBFloat16 = Mainloop::kNeedsBFloat16;
  static constexpr bool kHasSpareRegisters = Mainloop::kHasSpareRegisters;
  static constexpr int kWords = IsTf32<Mainloop> ? 2 : 1;
  static constexpr bool kTakesUpdate = requires { typename Mainloop::UpdateMma; };
  static constexpr bool kIsAlwaysTall = IsAlwaysTall<Mainloop>, kFillsRegisters = FillsRegisters<Mainloop>;

  // A box's height is fixed in its descriptor. A tile of `u` row units takes one box of `x_boxes[u - 1]` in each block.
  CUtensorMap x_boxes[Mainloop::kRowUnits];
  Mainloop mainloop;
  IndexedRows x;
  int depth_parts, part_depth;  // With two parts, the second weight follows the first along k.
  std::conditional_t<kTakesUpdate, Update, NoUpdate> update;

  explicit ProductLoader(const Product& product, TileLayout layout = TileLayout::kWide)
      : mainloop(product, layout), depth_parts(product.w_rest ? 2 : 1), update(product) {
    const MatrixView view = MatrixView::of(product.x.values);
    require(!kIsAlwaysTall || view.rows == product.work_rows(), "these rows must have been gathered");
    x = {view, kIsAlwaysTall ? Tensor{} : product.gather};
    part_depth = view.columns * kWords / depth_parts;
    for (int units = 1; units <= Mainloop::kRowUnits; ++units) {
      x_boxes[units - 1] = x.index ? CUtensorMap{} : make_factor_map(view, units * kRowUnit / kClusterSize);
    }
  }

  typename Tiles::Params tiles(const Plan& plan, const Product& product) const {
    require(kIsAlwaysTall || plan.layout == TileLayout::kWide || !(product.gather || product.activation),
            "this product needs the wide layout");
    const int slices = ceil_div(part_depth, kSlice) + (depth_parts - 1) * kSlicesPerStep * ceil_div(part_depth, kPanel);
    const int tile_columns = product.has_halves() ? kTileSide / 2 : kTileSide;
    const int columns = product.columns() - plan.left_columns;
    require(!plan.left_columns || (columns > 0 && columns % tile_columns == 0), "only a part-filled tile can be left");
    int tile_rows = Mainloop::kRowUnits * kRowUnit;
    if constexpr (requires { mainloop.tile_rows(); }) tile_rows = mainloop.tile_rows();
    return {.groups = Groups::of(product),
            .column_tiles = ceil_div(columns, tile_columns),
            .tile_columns = tile_columns,
            .tile_rows = tile_rows,
            .slices = x.rows > 0 ? slices : 0,
            .splits = 1,
            .split_steps = ceil_div(slices, kSlicesPerStep),
            .covers_all_rows = !product.skips_tail,
            .last_column_is_quick = Mainloop::kSkipsPanels && (columns - 1) % tile_columns < tile_columns / 2};
  }

  CUTLASS_DEVICE bool gathers() const { return !kIsAlwaysTall && x.index != nullptr; }
  CUTLASS_DEVICE bool copies() const { return Mainloop::kCopiesScales || gathers(); }

  // Returns how many stages `load` fills.
  CUTLASS_DEVICE int steps(const Tile& tile) const {
    if constexpr (kTakesUpdate) return tile.slices ? tile.steps() + update.steps() : 0;
    return tile.steps();
  }

  template <TileLayout kLayout>
  CUTLASS_DEVICE void load(const BlockTile<kLayout>& tile, StageWriter& stages) const {
    if (tile.slices == 0) return;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int part = 0; part < depth_parts; ++part) {
      if constexpr (kLayout == TileLayout::kWide) {
        if (stages.copies) {
          copy(tile, part, stages);
          continue;
        }
      }
      load_boxes(tile, part, stages);
    }
    if constexpr (kTakesUpdate) update.load(tile, stages);
  }

  template <class Element, TileLayout kLayout, class... Meanwhile>
  CUTLASS_DEVICE void multiply(const BlockTile<kLayout>& tile, int consumer, StageReader& stages,
                               Accumulators& accumulators, Meanwhile... meanwhile) const {
    mainloop.template multiply<Element>(tile, consumer, stages, accumulators, meanwhile...);
    if constexpr (kTakesUpdate) update.template add<Element>(mainloop, tile, consumer, stages, accumulators);
  }

 private:
  CUTLASS_DEVICE int steps_per_part(const Tile& tile) const { return tile.steps() >> (depth_parts - 1); }

  template <TileLayout kLayout>
  CUTLASS_DEVICE void load_boxes(const BlockTile<kLayout>& tile, int part, StageWriter& stages) const {
    using Block = BlockTile<kLayout>;
    const int end = tile.k_begin + steps_per_part(tile), line = Block::kWide ? 0 : tile.rank * tile.height() / 2;
    typename Mainloop::Feeder feeder(mainloop, tile, x, part, end);
    const int bytes = feeder.bytes(tile) + (x.index ? 0 : tile.height() * kLineBytes);

    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = tile.k_begin;;) {
      feeder.begin_batch(step);
      CUTLASS_PRAGMA_UNROLL
      for (int in_batch = 0; in_batch < Mainloop::Feeder::kBatchSteps; ++in_batch) {
        uint8_t* stage = stages.acquire();
        Barrier& barrier = stages.barrier();
        if (cute::elect_one_sync()) {
          feeder.load(tile, step, stage, barrier);
          // A box may reach into the next group's rows, whose products are never stored.
          if (!x.index) {
            tma_load(x_boxes[tile.row_units() - 1],
                     {(part * part_depth + step * kPanel) / kWords, tile.own_first_row() + line},
                     stage + Block::kRowOperandOffset + line * kLineBytes, barrier, !Block::kWide);
          }
        }
        feeder.write(in_batch, stages.shared, stages.count % kStages);
        if (cute::elect_one_sync()) barrier.arrive_expecting(bytes);
        stages.commit();
        if (++step == end) return;
      }
    }
  }

  CUTLASS_DEVICE void copy(const WideTile& tile, int part, StageWriter& stages) const {
    if constexpr (Mainloop::kCopiesScales) {
      typename Mainloop::ScaleCopy scales(mainloop, tile, x, part, part * steps_per_part(tile));
      const auto commit = [&] {
        scales.copy_next(stages.shared, stages.count % kStages);
        stages.commit();
      };
      if (gathers()) return gather_rows(tile, part, stages, commit);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int steps = steps_per_part(tile); steps > 0; --steps) stages.acquire(), commit();
    } else {
      gather_rows(tile, part, stages, [&] { stages.commit(); });
    }
  }

  // A row that is dropped, or is past the tile's end, reads row 0. Its products reach no other row.
  template <class Commit>
  CUTLASS_DEVICE void gather_rows(const WideTile& tile, int part, StageWriter& stages, Commit commit) const {
    const int* index = x.index + tile.own_first_row() + line_of_pass(0);
    const int lines_left = tile.own_rows() - line_of_pass(0);
    RowCopy<Mainloop::kRowUnits * WideTile::kHeightPerUnit / kLinesPerPass> rows(
        x, 2u * (part * part_depth + tile.k_begin * kPanel), [&](int pass) {
          const int row = pass * kLinesPerPass < lines_left ? index[pass * kLinesPerPass] : 0;
          return x.holds(row) ? row : 0;
        });
    constexpr int kUnrolledSteps = 4;  // Within so many steps, the addresses differ by constants.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int steps = steps_per_part(tile);; rows.advance(kUnrolledSteps * kLineBytes)) {
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < kUnrolledSteps; ++step) {
        rows.copy(stages.acquire() + WideTile::kRowOperandOffset, step * kLineBytes, tile.height());
        commit();
        if (--steps == 0) return;
      }
    }
  }
};

}  // namespace jax_cutlass::persistent
