// This is the wgmma streamer's side of W4A8. The stages are laid out as for W4A16.
//
// It takes only weights that are rounded. Exact ones are faster on W4A16's loop, with the rounded rows in 16 bits.
#pragma once

#include "kernels/formats/w4a8_loop.cuh"
#include "kernels/streamer/wgmma/nibbles.cuh"

namespace jax_cutlass::streamer {

template <class Shape>
struct StreamedW4A8 : StreamedNibbles<Shape> {
  using Stages = StreamedNibbles<Shape>;
  using Codec = typename Stages::Codec;

  W4A8Factors factors;

  StreamedW4A8(const Product& product, const Params& p)
      : Stages(product, p),
        factors(product.x, product.w, product.up_w(), product.first_up_channel(),
                p.row_groups ? Tensor{} : product.gather) {
    require(Codec::kUnitIsGroup || !jax_cutlass::has_long_groups(p.nibbles.format),
            "the streamer takes such groups only in 16 bits");
  }

  template <class Element, class Ring>
  CUTLASS_DEVICE void multiply(const Params& p, const Job& job, Ring& ring, float* accumulators) const {
    if (job.begin == job.end) return;
    const Tile& tile = job.tile;
    const typename Stages::Layout layout(Codec::kUnitIsGroup ? Stages::kUnits : this->groups, p.overflow, tile.group);
    const auto place_of = [&](int warp, int strip) {
      const int own = warp + strip * (Shape::kThreads / 32);
      const Channel first(p, Shape::kChannels, tile.strip, own * kUnitChannels);
      return StripPlace{first.is_up, first.column / kUnitChannels};
    };
    OverlappedStages<Ring> stages{ring};
    sm90::W4A8Loop<Codec, Element, decltype(layout), decltype(stages), Shape::kTokens / 16,
                   /*kTakesLongGroups=*/false>(factors, p.nibbles.format, layout, stages,
                                               {tile.group, tile.first_row, tile.rows, job.begin, job.end - job.begin})
        .run(accumulators, place_of, [](int) {});
  }
};

}  // namespace jax_cutlass::streamer
