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

// A box has strips of 16 channels, each with so many units of values and groups of scales along k.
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
  auto joining = [](const Tensor& tensor, int count) {
    MatrixView view = MatrixView::of(tensor);
    view.columns /= count, view.element_bytes *= count;
    return view;
  };
  const auto view = MatrixView::of;
  describe(&NibbleMaps::values, joining(w.values, 2), joining(second.values, 2), box.units * kUnitColumns);
  const int per_unit = ceil_div(kUnitDepth, w.group_size);
  describe(&NibbleMaps::scales, joining(w.scales, per_unit), joining(second.scales, per_unit),
           box.groups * kUnitChannels);
  describe(&NibbleMaps::zero_points, view(w.zero_points), view(second.zero_points), box.groups * kUnitChannels);
}

}  // namespace jax_cutlass::sm90
