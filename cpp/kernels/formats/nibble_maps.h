// Describes a 4-bit weight's arrays to TMA.
#pragma once

#include "kernels/arch/tensor_map.h"
#include "kernels/formats/format.h"

namespace jax_cutlass::sm90 {

// TMA sees the values as pairs of words, since a box has at most 256 columns.
constexpr int kUnitColumns = kUnitBytes / 8;

struct NibbleMaps {
  CUtensorMap values, scales, zero_points;
};

// Strips of 16 channels, by units of values and groups of scales along k.
struct NibbleBox {
  int strips, units, groups;
};

// The second half is `second`, or follows the first's `columns` if they are `joined`.
inline void describe_nibbles(NibbleMaps (&halves)[2], const Factor& w, const Factor& second, bool joined, int columns,
                             NibbleBox box) {
  require(!joined || columns % kUnitChannels == 0, "the halves of joined 4-bit weights must be multiples of 16 wide");
  auto describe = [&](CUtensorMap NibbleMaps::* map, MatrixView first, MatrixView other, int box_columns) {
    const auto [gate, up] = row_halves(first, other, joined, columns, kUnitChannels);
    halves[0].*map = make_unswizzled_map(gate, box.strips, box_columns);
    halves[1].*map = make_unswizzled_map(up, box.strips, box_columns);
  };
  auto in_pairs = [](const Tensor& words) {
    MatrixView view = MatrixView::of(words);
    view.columns /= 2, view.element_bytes = 8;
    return view;
  };
  const auto view = MatrixView::of;
  describe(&NibbleMaps::values, in_pairs(w.values), in_pairs(second.values), box.units * kUnitColumns);
  describe(&NibbleMaps::scales, view(w.scales), view(second.scales), box.groups * kUnitChannels);
  describe(&NibbleMaps::zero_points, view(w.zero_points), view(second.zero_points), box.groups * kUnitChannels);
}

}  // namespace jax_cutlass::sm90
