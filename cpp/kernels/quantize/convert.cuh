// Holds what the kernels of both conversions know of the weights. In each, a warp takes 32 of k by 64 channels.
#pragma once

#include <climits>

#include "kernels/formats/nibbles.cuh"
#include "kernels/formats/recipes.h"
#include "kernels/quantize/convert.h"

namespace jax_cutlass::convert {

constexpr int kWarps = 4, kChannels = 64;

// A block's tile is a unit of k for each warp.
struct Place {
  int matrix, panel, unit;
};

struct Weights {
  void *floats, *values, *scales;
  uint8_t* zero_points;
  float* global_scales;
  const int* order;
  DType dtype;
  bool k_last;
  int n, k, pitch, strips, units, groups, global_scale_count;
  int panels, depth_tiles, tiles;
  int across = 1;  // Tiles go across so many panels of channels before they go along k.
  NibbleScales format;

  explicit Weights(const Conversion& problem)
      : floats(problem.floats.data),
        values(problem.quantized.values.data),
        scales(problem.quantized.scales.data),
        zero_points(problem.quantized.zero_points.as<uint8_t>()),
        global_scales(problem.quantized.channel_scales.as<float>()),
        order(problem.order.as<int>()),
        dtype(problem.floats.dtype),
        k_last(problem.k_last),
        n(problem.n),
        k(problem.k),
        pitch(problem.floats.columns()),
        strips(ceil_div(n, kUnitChannels)),
        units(ceil_div(k, kUnitDepth)),
        global_scale_count(problem.quantized.channel_scales.columns()),
        panels(ceil_div(n, kChannels)),
        depth_tiles(ceil_div(units, kWarps)) {
    const Factor& w = problem.quantized;
    const int64_t all_tiles = problem.floats.matrices() * panels * depth_tiles;
    require(all_tiles <= INT_MAX / 8, "the weights to convert are too large: split them");
    tiles = all_tiles;
    if (w.format != Format::kFp8) format = NibbleScales(w);
    groups = w.format == Format::kFp8 ? 1 : ceil_div<int>(units, format.units_per_group);
  }

  CUTLASS_DEVICE Place place_of(unsigned tile) const {
    const unsigned column = tile / across / depth_tiles * across + tile % across;
    return {int(column / panels), int(column % panels), int(tile / across % depth_tiles * kWarps + threadIdx.x / 32)};
  }

  // Returns the row of the floats that this lane's place in the unit stands for, or -1 if there is none.
  CUTLASS_DEVICE int own_row(const Place& at) const {
    const int place = at.unit * kUnitDepth + threadIdx.x % 32;
    const int row = order && place < k ? order[int64_t{at.matrix} * k + place] : place;
    return in_range(row, k) ? row : -1;
  }

  CUTLASS_DEVICE int64_t strip_of(const Place& at, int channel) const {
    return int64_t{at.matrix} * strips + channel / kUnitChannels;
  }

  // Returns where the scales of a strip's unit start, among the `groups * 16` that each strip has.
  CUTLASS_DEVICE int64_t first_scale(const Place& at, int channel) const {
    return (strip_of(at, channel) * groups + format.group_of(at.unit)) * kUnitChannels;
  }

  CUTLASS_DEVICE uint2* words_of(const Place& at, int channel) const {
    return static_cast<uint2*>(values) + (strip_of(at, channel) * units + at.unit) * 32;
  }

  CUTLASS_DEVICE float global_scale(const Place& at, int channel) const {
    return global_scales[int64_t{at.matrix} * global_scale_count + min(channel, global_scale_count - 1)];
  }
};

// Calls `function` with the `type_identity` of a 4-bit format's codec.
template <class Function>
void with_codec(const Factor& w, Function function) {
  if (w.format == Format::kInt4) return function(std::type_identity<Int4>{});
  w.group_size == kMxfp4Group ? function(std::type_identity<Mxfp4>{}) : function(std::type_identity<Nvfp4>{});
}

}  // namespace jax_cutlass::convert
