// This is the wgmma streamer's side of W4A8. The stages are laid out as for W4A16.
#pragma once

#include "kernels/formats/w4a8_loop.cuh"
#include "kernels/streamer/wgmma/nibbles.cuh"

namespace jax_cutlass::streamer {

// A lane keeps the scale of one in each 32 rows.
template <int kRows>
struct LaneRowScales {
  CUTLASS_DEVICE LaneRowScales(const W4A8Factors& factors, const sm90::W4A8Tile& tile) : all(factors.x_scales) {
    for (int i = 0; i < kCount; ++i) sources[i] = tile.source(factors, 32 * i + lane());
  }

  CUTLASS_DEVICE void start() {
    for (int i = 0; i < kCount; ++i) own[i] = all[sources[i]];
  }
  CUTLASS_DEVICE void finish() const {}
  CUTLASS_DEVICE float2 pair(int row) const {
    const int first = row % 32 + lane() % 4 * 2;
    return {__shfl_sync(kAllLanes, own[row / 32], first), __shfl_sync(kAllLanes, own[row / 32], first + 1)};
  }

  static constexpr int kCount = ceil_div(kRows, 32);
  const float* all;
  int sources[kCount];
  float own[kCount];
};

template <class Shape>
struct StreamedW4A8 : StreamedNibbles<Shape> {
  using Stages = StreamedNibbles<Shape>;
  using Codec = typename Stages::Codec;

  W4A8Factors factors;

  StreamedW4A8(const Product& product, const Params& p)
      : Stages(product, p),
        factors(product.x, product.w, product.up_w(), product.first_up_channel(),
                p.row_groups ? Tensor{} : product.gather) {}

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
    const sm90::W4A8Tile own{tile.group, tile.first_row, tile.rows, job.begin, job.end - job.begin};
    LaneRowScales<Shape::kTokens> row_scales(factors, own);
    sm90::W4A8Loop<Codec, Element, decltype(layout), decltype(stages)>(factors, p.nibbles.format, layout, stages, own)
        .run(accumulators, row_scales, place_of);
  }
};

}  // namespace jax_cutlass::streamer
