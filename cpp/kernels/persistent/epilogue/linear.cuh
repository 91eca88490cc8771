// This epilogue writes `alpha * row_scale * (accumulators + bias) + beta * c`, in 16 bits or float32.
#pragma once

#include "kernels/persistent/epilogue/deferred_store.cuh"
#include "kernels/persistent/mainloop/row_copy.cuh"

namespace jax_cutlass::persistent {

struct LinearEpilogue {
  static constexpr bool kHasInput = true, kDefersStores = true;

  EpilogueInput input;  // This is `c`, unless it has no parts.
  Output output;
  Scatter scatter;  // If this has an index, it takes the place of `output`.
  const float *alpha, *beta, *row_scale;
  FloatArray bias;
  IndexedRows x;  // The epilogue zeroes the rows that this one's index drops.
  int columns;
  bool out_is_float32;

  // With `beta == 0`, `c` is not read: it may hold NaN.
  CUTLASS_DEVICE bool has_input() const { return input.parts > 0 && value_or(beta, 1.f) != 0; }
  CUTLASS_DEVICE bool reads_input(const Tile&) const { return true; }

  template <TileLayout kLayout>
  CUTLASS_DEVICE bool is_idle(const BlockTile<kLayout>& tile, int consumer) const {
    return tile.column(consumer * BlockTile<kLayout>::kPanelsPerConsumer) >= columns;
  }

  template <class Element, TileLayout kLayout>
  class ForTile {
    using Block = BlockTile<kLayout>;
    static constexpr int kPanels = Block::kPanelsPerConsumer;
    // These bits are the factor of a row that must be zero even if its accumulators are NaN. No product of floats has
    // them.
    static constexpr uint32_t kDropped = 0xffffffff;

   public:
    // Starts the loads whose results `finish` needs.
    CUTLASS_DEVICE ForTile(const LinearEpilogue& params, const Block& tile, int consumer) : params_(params) {
      alpha_ = value_or(params.alpha, 1.f);
      beta_ = value_or(params.beta, 1.f);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < factors_.kPerThread; ++i) {
        const bool own = factors_.row(i) < tile.own_rows();
        const int row = tile.own_first_row() + factors_.row(i);
        factors_.fetched[i] = own && params.row_scale ? params.row_scale[row] : 1.f;
        sources_[i] = own && params.x.index ? params.x.index[row] : 0;
        if (own && params.scatter.index) ptx::prefetch(params.scatter.index + row);
      }
      if (!params.bias || tile.group < 0 || tile.matrix > 0) return;
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        bias_[panel].template fetch<Element>(params.bias, int64_t(tile.group) * params.columns,
                                             tile.column(consumer * kPanels + panel), params.columns);
      }
    }

    CUTLASS_DEVICE void finish(const Block& tile, const Accumulators& accumulators, bool has_input,
                               ConsumerContext& context) {
      const bool scales = uniform(share_factors(tile, context));
      if (is_float32() || params_.scatter.index || (has_input && params_.input.parts == 2)) {
        write_one_by_one(tile, accumulators, scales, has_input, context);
      } else if (scales || has_input) {
        write_16_bits(tile, accumulators, scales, has_input, context);
      } else {
        write_16_bits(tile, accumulators, false, false, context);
      }
    }

    // Does what `finish` does, but leaves plain 16-bit results to a deferred store.
    CUTLASS_DEVICE DeferredStore<Element, kLayout> finish_later(const Block& tile, const Accumulators& accumulators,
                                                                bool has_input, ConsumerContext& context) {
      if (has_input || params_.out_is_float32 || params_.scatter.index) {
        finish(tile, accumulators, has_input, context);
        return {};
      }
      auto deferred = [&](auto change) {
        return DeferredStore<Element, kLayout>(tile, context, [&](int index) {
          Fragment fragment = Fragment::of<kLayout>(accumulators, index);
          change(fragment, index);
          return fragment;
        });
      };
      if (uniform(params_.bias && !params_.row_scale && !params_.x.index && alpha_ == 1)) {
        return deferred([&](Fragment& fragment, int index) { bias_[index % kPanels].add_to(fragment); });
      }
      if (uniform(share_factors(tile, context))) {
        return deferred([&](Fragment& fragment, int index) { scale(fragment, index, context); });
      }
      return deferred([](Fragment&, int) {});
    }

   private:
    using Input = InputReader</*kStoresInPlace=*/false>;

    CUTLASS_DEVICE bool is_float32() const { return std::is_same_v<Element, float> || params_.out_is_float32; }

    CUTLASS_DEVICE StoreTile store_tile(const Block& tile, int consumer, int fragment, int part = 0) const {
      const int column = tile.column(consumer * kPanels + fragment % kPanels) + part * kPanel / 2;
      return StoreTile::at(tile, fragment / kPanels * kStoreTileRows, column, tile.matrix);
    }

    // The common cases are unrolled, and go two fragments at a time: branches and barriers cost more than the
    // arithmetic.
    CUTLASS_DEVICE void write_16_bits(const Block& tile, const Accumulators& accumulators, bool scales, bool has_input,
                                      ConsumerContext& context) const {
      StoreTileWriter& store_tiles = context.store_tiles;
      Input input(context.stages, context.consumer);
      uint8_t* c = has_input ? input.take(EpilogueInput::kStoreTilesPerStage) : nullptr;
      static_assert(kAccumulators / Fragment::kSize == EpilogueInput::kStoreTilesPerStage);
      CUTLASS_PRAGMA_UNROLL
      for (int first = 0; first < kAccumulators / Fragment::kSize; first += 2) {
        if (first >= tile.fragments()) break;
        Fragment pair[2] = {Fragment::of<kLayout>(accumulators, first), Fragment::of<kLayout>(accumulators, first + 1)};
        if (scales) {
          for (int i : {0, 1}) scale(pair[i], first + i, context);
        }
        if (has_input) {
          for (int i : {0, 1}) add_c(pair[i], context.copy.load<Element>(c + (first + i) * kStoreTileBytes));
        }
        store_tiles.acquire<2>();
        for (int i : {0, 1}) context.copy.store<Element>(pair[i], store_tiles[i]);
        store_tiles.publish<2>(
            [&](int i, uint8_t* data) { params_.output.store(store_tile(tile, context.consumer, first + i), data); });
      }
      input.finish();
    }

    CUTLASS_DEVICE void write_one_by_one(const Block& tile, const Accumulators& accumulators, bool scales,
                                         bool has_input, ConsumerContext& context) const {
      StoreTileWriter& store_tiles = context.store_tiles;
      Input input(context.stages, context.consumer);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = 0; index < tile.fragments(); ++index) {
        Fragment fragment = Fragment::of<kLayout>(accumulators, index);
        if (scales) scale(fragment, index, context);
        if (has_input) {
          uint8_t* c = input.take(params_.input.parts);
          const bool is_wide = params_.input.parts == 2;
          add_c(fragment, is_wide ? context.copy.load_float32(c, c + kStoreTileBytes) : context.copy.load<Element>(c));
        }
        auto part = [&](int i) { return store_tile(tile, context.consumer, index, i); };
        if (is_float32()) {
          store_tiles.acquire<2>();
          context.copy.store_float32(fragment, store_tiles[0], store_tiles[1]);
          write<2>(store_tiles, part);
        } else {
          store_tiles.acquire<1>();
          context.copy.store<Element>(fragment, store_tiles[0]);
          write<1>(store_tiles, part);
        }
      }
      input.finish();
    }

    template <int kCount, class Part>
    CUTLASS_DEVICE void write(StoreTileWriter& store_tiles, Part part) const {
      const Scatter& scatter = params_.scatter;
      if (!scatter.index) {
        return store_tiles.publish<kCount>([&](int i, uint8_t* data) { params_.output.store(part(i), data); });
      }
      const Scatter::Targets targets = scatter.targets(part(0));
      store_tiles.sync();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < kCount; ++i) scatter.store<Element>(targets, part(i).first_column, store_tiles[i], beta_);
      __syncwarp();
    }

    // Returns whether the accumulators need `scale`.
    CUTLASS_DEVICE bool share_factors(const Block& tile, ConsumerContext& context) {
      const bool always = params_.row_scale || params_.bias || alpha_ != 1;
      if (!always && !params_.x.index) return false;
      const bool empty = tile.group < 0 || (tile.slices == 0 && !params_.bias);
      bool needs = always;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < factors_.kPerThread; ++i) {
        const bool dropped = empty || (params_.x.index && !params_.x.holds(sources_[i]));
        factors_.fetched[i] = dropped ? __uint_as_float(kDropped) : __fmul_rn(alpha_, factors_.fetched[i]);
        needs |= dropped;
      }
      return factors_.share(context.shared, context.consumer, needs);
    }

    CUTLASS_DEVICE void scale(Fragment& fragment, int index, ConsumerContext& context) const {
      float factors[Fragment::kOwnRows];
      factors_.read(context.shared, context.consumer, index / kPanels * kStoreTileRows, factors);
      const PanelBias bias = index % kPanels ? PanelBias(bias_[kPanels - 1]) : PanelBias(bias_[0]);
      bias.add_to(fragment);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Fragment::kSize; ++i) {
        const float factor = factors[Fragment::own_row(i)];
        fragment[i] = __float_as_uint(factor) == kDropped ? 0.f : scale_and_bias(fragment[i], {.row_scale = factor});
      }
    }

    CUTLASS_DEVICE void add_c(Fragment& fragment, const Fragment& c) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Fragment::kSize; ++i) fragment[i] = fmaf(beta_, c[i], fragment[i]);
    }

    const LinearEpilogue& params_;
    float alpha_, beta_;
    RowFactors<kLayout> factors_;
    int sources_[RowFactors<kLayout>::kPerThread];
    PanelBias bias_[kPanels];
  };
};

}  // namespace jax_cutlass::persistent
