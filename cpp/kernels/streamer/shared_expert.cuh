// Lets a layer's product take a shared expert as one more group, whose weights lie apart from the others'.
//
// Such kernels are compiled on their own, since the second weights double the parameters, which each launch copies.
#pragma once

#include "kernels/streamer/schedule.cuh"
#include "kernels/streamer/streamer.h"

namespace jax_cutlass::streamer {

// The shared expert's tiles come first, and its rows of the result follow those of the groups.
struct ParamsWithShared : Params {
  mma::Params shared;  // Only the loads read these.
  int shared_tiles, shared_rows, first_shared_x_row;
  cutlass::FastDivmod shared_row_tiles;
};

template <class Shape>
struct WithShared : Shape {
  using Params = ParamsWithShared;
};

template <class Shape>
constexpr bool kHasShared = std::is_same_v<typename Shape::Params, ParamsWithShared>;

// Returns the product of the plan's shared expert, after checking it.
Product shared_product(const Plan& plan, const Product& product);

// instances/shared_expert.sm90a.cu defines this.
void launch_with_shared(Stream stream, const Plan& plan, const Product& product, const ParamsWithShared& params);

constexpr int kSharedGroup = -1;

class TilesWithShared : public TileMap {
 public:
  CUTLASS_DEVICE TilesWithShared(const ParamsWithShared& p, int tokens, bool defers = false)
      : TileMap(p, tokens, defers), p_(p), tokens_(tokens) {}

  CUTLASS_DEVICE int count() const { return p_.shared_tiles + TileMap::count(); }

  CUTLASS_DEVICE Tile operator[](int index) const {
    if (index >= p_.shared_tiles) return TileMap::operator[](index - p_.shared_tiles);
    int row_tile;
    const int strip = p_.shared_row_tiles.divmod(row_tile, index);
    return tile_of(kSharedGroup, p_.groups.rows, p_.shared_rows, tokens_, row_tile, strip);
  }

 private:
  const ParamsWithShared& p_;
  int tokens_;
};

template <class Shape>
using TileMapOf = std::conditional_t<kHasShared<Shape>, TilesWithShared, TileMap>;

// This is a tile as its loads see it, with the parameters that have its weights.
template <class P>
struct TileSource {
  bool is_shared;
  const P& p;
  Tile tile, in_x;  // The first counts the rows that it writes, and the second those that it reads.
};

CUTLASS_DEVICE TileSource<Params> source_of(const Params& p, const Tile& tile) { return {false, p, tile, tile}; }

CUTLASS_DEVICE TileSource<mma::Params> source_of(const ParamsWithShared& p, const Tile& tile) {
  const bool is_shared = tile.group == kSharedGroup;
  const int group = is_shared ? 0 : tile.group, shift = is_shared ? p.first_shared_x_row - p.groups.rows : 0;
  // An offset keeps the parameters in constant memory, where a choice of pointers would not.
  const char* first = reinterpret_cast<const char*>(static_cast<const mma::Params*>(&p));
  return {
      is_shared,
      *reinterpret_cast<const mma::Params*>(first + (is_shared ? reinterpret_cast<const char*>(&p.shared) - first : 0)),
      {group, tile.first_row, tile.rows, tile.strip},
      {group, tile.first_row + shift, tile.rows, tile.strip}};
}

}  // namespace jax_cutlass::streamer
