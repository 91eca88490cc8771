// This is the activation's epilogue in the tall layout, where a consumer has one panel of columns. In a gated product
// the first consumer has the gates and the second their up halves, so they trade half their rows in shared memory.
#pragma once

#include "kernels/persistent/epilogue/activation.cuh"

namespace jax_cutlass::persistent {

struct TallActivationEpilogue : ActivationEpilogue {
  template <TileLayout kLayout>
  CUTLASS_DEVICE int column(const BlockTile<kLayout>& tile, int consumer) const {
    return gated ? tile.gated_column(consumer) : tile.column(consumer);
  }

  template <TileLayout kLayout>
  CUTLASS_DEVICE bool is_idle(const BlockTile<kLayout>& tile, int consumer) const {
    return column(tile, consumer) >= columns;
  }

  template <class Element, TileLayout kLayout>
  class ForTile {
    using Block = BlockTile<kLayout>;

   public:
    CUTLASS_DEVICE ForTile(const TallActivationEpilogue& params, const Block& tile, int consumer) : params_(params) {
      if (!params.bias[0] || tile.group < 0) return;
      bias_.template fetch<Element>(params.bias[consumer], int64_t(tile.group) * params.bias_pitch,
                                    params.column(tile, consumer), params.columns);
    }

    CUTLASS_DEVICE void finish(const Block& tile, Accumulators& accumulators, bool, ConsumerContext& context) const {
      if (params_.bias[0]) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kAccumulators; ++i)
          accumulators[i] = scale_and_bias(accumulators[i], {.bias = bias_.values[Fragment::own_column(i)]});
      }
      if (params_.keeps_pre || !params_.gated) write_one_by_one(tile, accumulators, context);
      if (!params_.gated || params_.only_pre) return;
      trade(tile, accumulators, context);

      StoreTileWriter& store_tiles = context.store_tiles;
      const auto fragment_of = [&](int pair) { return 2 * pair + context.consumer; };
      CUTLASS_PRAGMA_UNROLL
      for (int pair = 0; pair < kStoreSlots; ++pair) {
        if (fragment_of(pair) >= tile.fragments()) break;
        Fragment gate = Fragment::of<kLayout>(accumulators, 2 * pair),
                 up = Fragment::of<kLayout>(accumulators, 2 * pair + 1);
        params_.function.apply(gate.values, up.values, true);
        context.copy.store<Element>(gate, store_tiles[pair]);
      }
      const int column = params_.column(tile, context.consumer);
      store_tiles.publish<kStoreSlots>([&](int pair, uint8_t* data) {
        params_.output.store(StoreTile::at(tile, fragment_of(pair) * kStoreTileRows, column), data);
      });
    }

   private:
    static constexpr int kBothConsumers = 1 + kConsumers;  // This names a barrier, after those of each.

    // Writes what needs no trade: the consumer's own half of `pre`, and an activation that has no gate.
    CUTLASS_DEVICE void write_one_by_one(const Block& tile, const Accumulators& accumulators,
                                         ConsumerContext& context) const {
      StoreTileWriter& store_tiles = context.store_tiles;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = 0; index < tile.fragments(); ++index) {
        Fragment fragment = Fragment::of<kLayout>(accumulators, index);
        const auto write = [&](const Output& output) {
          const StoreTile to = StoreTile::at(tile, index * kStoreTileRows, params_.column(tile, context.consumer),
                                             params_.gated ? context.consumer : 0);
          store_tiles.acquire<1>();
          context.copy.store<Element>(fragment, store_tiles[0]);
          store_tiles.publish<1>([&](int, uint8_t* data) { output.store(to, data); });
        };
        if (params_.keeps_pre) write(params_.pre);
        if (params_.gated || params_.only_pre) continue;
        params_.function.apply(fragment.values, [](int) { return 1.f; });
        write(params_.output);
      }
    }

    // Swaps the first consumer's odd fragments with the second's even ones, so that each pair of fragments is gates and
    // their up halves. A consumer's store tiles hold two in float32, so there are two rounds. In the second, a thread
    // writes where it has just read. The store tiles are free afterwards.
    static CUTLASS_DEVICE void trade(const Block& tile, Accumulators& accumulators, ConsumerContext& context) {
      constexpr int kRound = 4 * Fragment::kSize;
      static_assert(2 * kRound == kAccumulators && 2 * kRound * kWarpgroup == kStoreSlots * kStoreTileBytes);
      const auto move = [&](int round, int owner, auto function) {
        float4* room = reinterpret_cast<float4*>(context.shared.store_tiles[owner]) + threadIdx.x % kWarpgroup;
        const auto from = [&](int first) {
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 8; ++i)
            function(accumulators + round * kRound + first + i / 4 * 2 * Fragment::kSize + i % 4 * 4,
                     room[i * kWarpgroup]);
        };
        context.consumer == 0 ? from(Fragment::kSize) : from(0);
      };
      const auto give = [](float* own, float4& room) { room = {own[0], own[1], own[2], own[3]}; };
      const auto take = [](float* own, const float4& room) {
        const float4 four = room;
        own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
      };
      const int own = context.consumer, other = 1 - own;
      const bool has_two_rounds = tile.fragments() > 4;

      context.store_tiles.acquire<kStoreSlots>();
      move(0, own, give);
      ptx::sync(kBothConsumers, kConsumers * kWarpgroup);
      move(0, other, take);
      if (has_two_rounds) move(1, other, give);
      ptx::sync(kBothConsumers, kConsumers * kWarpgroup);
      if (has_two_rounds) {
        move(1, own, take);
        context.store_tiles.sync();
      }
    }

    const TallActivationEpilogue& params_;
    PanelBias bias_;
  };
};

}  // namespace jax_cutlass::persistent
