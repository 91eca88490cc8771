// Describes a packed weight's arrays to TMA.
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
  require(!joined || columns % kUnitChannels == 0, "the halves of joined packed weights must be multiples of 16 wide");
  auto describe = [&](CUtensorMap NibbleMaps::* map, MatrixView first, MatrixView other, int box_columns) {
    const auto [gate, up] = row_halves(first, other, joined, columns, kUnitChannels);
    halves[0].*map = make_unswizzled_map(gate, box.strips, box_columns);
    halves[1].*map = make_unswizzled_map(up, box.strips, box_columns);
  };
  auto in_pieces = [](const Tensor& tensor, int bytes) {
    MatrixView view = MatrixView::of(tensor);
    view.columns = view.row_pitch / bytes, view.element_bytes = bytes;
    return view;
  };
  const auto view = MatrixView::of;
  describe(&NibbleMaps::values, in_pieces(w.values, 8), in_pieces(second.values, 8),
           box.units * w.planes() * kUnitColumns);
  describe(&NibbleMaps::scales, in_pieces(w.scales, w.scale_bytes()), in_pieces(second.scales, w.scale_bytes()),
           box.groups * kUnitChannels);
  if (w.overflow()) return;
  describe(&NibbleMaps::zero_points, view(w.zero_points), view(second.zero_points), box.groups * kUnitChannels);
}

}  // namespace jax_cutlass::sm90
