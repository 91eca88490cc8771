// Describes an INT4 weight's arrays to TMA.
#pragma once

#include "kernels/arch/tensor_map.h"
#include "kernels/formats/format.h"

namespace jax_cutlass::sm90 {

// TMA sees the values as pairs of words, since a box has at most 256 columns.
constexpr int kUnitColumns = kInt4UnitBytes / 8;

struct Int4Maps {
  CUtensorMap values, scales, zero_points;
};

// Strips of 16 channels, by units of values and groups of scales along k.
struct Int4Box {
  int strips, units, groups;
};

// The second half is `second_w`, or follows the first's `columns` if they are `joined`.
inline void describe_int4(Int4Maps (&halves)[2], const Tensor& w, const Tensor& second_w,
                          const Quantization& quantization, bool joined, int columns, Int4Box box) {
  require(!joined || columns % kInt4Channels == 0, "the halves of joined INT4 weights must be multiples of 16 wide");
  auto describe = [&](CUtensorMap Int4Maps::* map, MatrixView first, MatrixView second, int box_columns) {
    const auto [gate, up] = row_halves(first, second, joined, columns, kInt4Channels);
    halves[0].*map = make_unswizzled_map(gate, box.strips, box_columns);
    halves[1].*map = make_unswizzled_map(up, box.strips, box_columns);
  };
  auto in_pairs = [](const Tensor& words) {
    MatrixView view = MatrixView::of(words);
    view.columns /= 2, view.element_bytes = 8;
    return view;
  };
  const auto view = MatrixView::of;
  const Tensor *scales = quantization.w_scales, *zero_points = quantization.zero_points;
  describe(&Int4Maps::values, in_pairs(w), in_pairs(second_w), box.units * kUnitColumns);
  describe(&Int4Maps::scales, view(scales[0]), view(scales[1]), box.groups * kInt4Channels);
  describe(&Int4Maps::zero_points, view(zero_points[0]), view(zero_points[1]), box.groups * kInt4Channels);
}

}  // namespace jax_cutlass::sm90
