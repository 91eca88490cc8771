#include "kernels/arch/tensor_map.h"

#include <cudaTypedefs.h>

namespace jax_cutlass::sm90 {
namespace {

// The driver's function is found through the runtime, so that the extension loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static const auto function = [] {
    void* address = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000, cudaEnableDefault),
               "finding cuTensorMapEncodeTiled");
    require(address, "the NVIDIA driver is too old for TMA: upgrade it");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(address);
  }();
  return function;
}

struct Axis {
  int64_t length, pitch;
};

// `axes` follow the columns, and the first of them starts `offset` bytes from the view's data. Without
// `box_columns`, a box is made of swizzled lines.
CUtensorMap encode(const MatrixView& view, int box_rows, int64_t offset, std::initializer_list<Axis> axes,
                   int box_columns = 0, bool rounds = false) {
  CUtensorMap map{};
  if (!view.data || view.columns == 0 || view.rows == 0) return map;
  cuuint64_t lengths[4] = {cuuint64_t(view.columns)}, pitches[3];
  int rank = 1;
  for (const Axis& axis : axes) {
    pitches[rank - 1] = axis.pitch;
    lengths[rank++] = axis.length;
  }
  const cuuint32_t box[] = {cuuint32_t(box_columns ? box_columns : 128 / view.element_bytes), cuuint32_t(box_rows), 1,
                            1},
                   steps[] = {1, 1, 1, 1};
  const auto type = rounds                    ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                    : view.element_bytes == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT64
                    : view.element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                    : view.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                              : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  void* start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + offset);
  const CUresult status =
      encoder()(&map, type, rank, start, lengths, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                box_columns ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("describing a buffer to TMA failed with CUDA error " + std::to_string(status));
  }
  return map;
}

}  // namespace

MatrixView MatrixView::of(const Tensor& tensor) {
  const int bytes = is_fp8(tensor.dtype) ? 2 : size_of(tensor.dtype);
  const int64_t pitch = tensor.columns() * size_of(tensor.dtype);
  require(tensor.size() == 0 || pitch % 16 == 0, "a matrix's rows must be a multiple of 16 bytes long");
  return {.data = tensor.as<char>(),
          .row_pitch = pitch,
          .matrix_pitch = tensor.rows() * pitch,
          .columns = int(pitch / bytes),
          .rows = int(tensor.rows()),
          .matrices = int(tensor.matrices()),
          .element_bytes = bytes};
}

MatrixView MatrixView::column_range(int first, int count) const {
  MatrixView view = *this;
  if (data) view.data += int64_t(first) * element_bytes;
  view.columns = count;
  return view;
}

MatrixView MatrixView::row_range(int first, int count) const {
  MatrixView view = *this;
  if (data) view.data += first * row_pitch;
  view.rows = count;
  return view;
}

MatrixView MatrixView::halves() const {
  MatrixView view = column_range(0, columns / 2);
  view.matrices = 2;
  view.matrix_pitch = int64_t(view.columns) * element_bytes;
  return view;
}

CUtensorMap make_tensor_map(const MatrixView& view, int box_rows) {
  return encode(view, box_rows, 0, {{view.rows, view.row_pitch}, {view.matrices, view.matrix_pitch}});
}

CUtensorMap make_factor_map(const MatrixView& view, int box_rows) {
  return encode(view, box_rows, 0, {{view.rows, view.row_pitch}, {view.matrices, view.matrix_pitch}}, 0,
                /*rounds=*/view.element_bytes == 4);
}

CUtensorMap make_unswizzled_map(const MatrixView& view, int box_rows, int box_columns) {
  return encode(view, box_rows, 0, {{view.rows, view.row_pitch}, {view.matrices, view.matrix_pitch}}, box_columns);
}

CUtensorMap make_window_map(const MatrixView& view, int box_rows, int first_row) {
  const int64_t windows = int64_t(view.rows) - first_row - box_rows + 1;
  if (windows <= 0) return {};
  return encode(view, box_rows, first_row * view.row_pitch,
                {{box_rows, view.row_pitch}, {windows, view.row_pitch}, {view.matrices, view.matrix_pitch}});
}

}  // namespace jax_cutlass::sm90
