// Loads rows by index with `cp.async`, which TMA cannot do, into the layout that TMA would give.
//
// While wgmma runs, other instructions issue several times more slowly, and a stage is late if the copying warps take
// long over it. So addresses are made ready before the stage is free, and the copies go out back to back.
#pragma once

#include "kernels/arch/tensor_map.h"
#include "kernels/persistent/pipeline.cuh"

namespace jax_cutlass::persistent {

// The copying warps take 8 lines at a time: 8 threads to a line.
constexpr int kLinesPerPass = 32 * kCopyWarps / 8;
constexpr int kPassesPerPanel = kPanel / kLinesPerPass;

// Returns the line that this thread copies in a `pass`.
CUTLASS_DEVICE int line_of_pass(int pass) { return pass * kLinesPerPass + threadIdx.x / 8; }

// This is a matrix whose rows are taken through an optional index.
struct IndexedRows {
  const char* data;
  const int* index;
  uint32_t pitch, row_bytes;
  int rows;

  IndexedRows() = default;
  IndexedRows(const MatrixView& view, const Tensor& index)
      : data(view.data),
        index(index.as<int>()),
        pitch(view.row_pitch),
        row_bytes(uint32_t(view.columns) * view.element_bytes),
        rows(view.rows) {}

  // Returns the row that a work row reads. It may be out of range.
  CUTLASS_DEVICE int source(int work_row) const { return index ? index[work_row] : work_row; }
  CUTLASS_DEVICE bool holds(int row) const { return in_range(row, rows); }
};

// Does this thread's part in copying a line's worth of `kPasses * kLinesPerPass` rows.
template <int kPasses>
class RowCopy {
 public:
  // `row(pass)` is the row for this thread's line of that pass. The lines start at `first_byte` of their rows.
  template <class Row>
  CUTLASS_DEVICE RowCopy(const IndexedRows& matrix, uint32_t first_byte, Row row)
      : bytes_left_(int64_t(matrix.row_bytes) - first_byte - threadIdx.x % 8 * 16) {
    const char* start = matrix.data + first_byte + threadIdx.x % 8 * 16;
    int rows[kPasses];  // All are asked for before the first is waited for.
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = row(pass);
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) sources_[pass] = ptx::offset_now(start, rows[pass], matrix.pitch);
  }

  // Copies at least the first `lines`, from the constant `offset` in bytes. What lies past the end of a row
  // becomes zero, as does the line of a pass that is not `live(pass)`.
  template <class Live>
  CUTLASS_DEVICE void copy(const uint8_t* panel, int offset, int lines, Live live) const {
    const uint32_t line = ptx::shared_address(panel) + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const bool in_row = offset < bytes_left_;
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass % 4 == 0 && pass * kLinesPerPass >= lines) break;
      ptx::copy_async(line + pass * kLinesPerPass * kLineBytes, sources_[pass] + offset, in_row && live(pass));
    }
  }

  CUTLASS_DEVICE void copy(const uint8_t* panel, int offset, int lines = kPasses * kLinesPerPass) const {
    copy(panel, offset, lines, [](int) { return true; });
  }

  CUTLASS_DEVICE void advance(int bytes) {
    bytes_left_ -= bytes;
    CUTLASS_PRAGMA_UNROLL
    for (const char*& source : sources_) source = ptx::offset_now(source, bytes, 1);
  }

 private:
  const char* sources_[kPasses];
  int bytes_left_;
};

}  // namespace jax_cutlass::persistent
