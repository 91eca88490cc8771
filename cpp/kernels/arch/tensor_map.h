// Makes TMA descriptors on the host.
#pragma once

#include <cuda.h>

#include <utility>

#include "kernels/common/types.h"

namespace jax_cutlass::sm90 {

// A view is a stack of matrices with any pitches, which are in bytes.
struct MatrixView {
  char* data;
  int64_t row_pitch, matrix_pitch;
  int columns, rows, matrices, element_bytes;

  // An FP8 array is seen as 16-bit words.
  static MatrixView of(const Tensor& tensor);

  MatrixView column_range(int first, int count) const;
  MatrixView row_range(int first, int count) const;

  // Returns one matrix's left and right halves, as a stack of two.
  MatrixView halves() const;
};

// Returns the gate and up halves of a gated product's array, which has a row for every `columns_per_row` columns of the
// product.
inline std::pair<MatrixView, MatrixView> row_halves(const MatrixView& first, const MatrixView& second, bool joined,
                                                    int columns, int columns_per_row = 1) {
  if (!joined) return {first, second};
  const int rows = columns / columns_per_row;
  return {first.row_range(0, rows), first.row_range(rows, rows)};
}

// Describes boxes of `box_rows` swizzled 128-byte lines. An empty view's descriptor must not be used.
CUtensorMap make_tensor_map(const MatrixView& view, int box_rows);

// Describes the same boxes for a factor of wgmma, so that a load rounds float32 to the nearest TF32.
CUtensorMap make_factor_map(const MatrixView& view, int box_rows);

// Describes the same boxes by the coordinates (column, row of a window, window, matrix). Window `i` is the `box_rows`
// rows from row `first_row + i` on, and the last one ends with the matrix.
CUtensorMap make_window_map(const MatrixView& view, int box_rows, int first_row);

// Describes boxes that arrive as dense matrices, with no swizzle.
CUtensorMap make_unswizzled_map(const MatrixView& view, int box_rows, int box_columns);

}  // namespace jax_cutlass::sm90
