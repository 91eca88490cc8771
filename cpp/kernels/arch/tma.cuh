// Copies between global and shared memory by TMA. One thread issues each.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/arch/barrier.cuh"
#include "kernels/arch/tensor_map.h"
#include "kernels/arch/warpgroup.cuh"

namespace jax_cutlass::sm90 {

// A corner is where a box starts. What lies outside the view is read as zero and is not written.
struct Corner {
  int column, row, matrix = 0;
};

constexpr uint64_t kNormalEviction = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

constexpr uint16_t kBothBlocks = 0b11;

// A `multicast` loads to the same place, and signals the same barrier, in both blocks of a cluster of two.
CUTLASS_DEVICE void tma_load(const CUtensorMap& map, Corner at, void* to, Barrier& barrier, bool multicast = false) {
  if (multicast) {
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier.word(), kBothBlocks, kNormalEviction, to, at.column, at.row,
                                           at.matrix);
  } else {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier.word(), kNormalEviction, to, at.column, at.row, at.matrix);
  }
}

// Loads data that is read once, and so should be the first to leave L2.
CUTLASS_DEVICE void tma_load_once(const CUtensorMap& map, Corner at, void* to, Barrier& barrier) {
  const auto hint = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);
  cute::SM90_TMA_LOAD_3D::copy(&map, barrier.word(), hint, to, at.column, at.row, at.matrix);
}

// The next two classes move only the first rows of a box, so that it stops where a group does and no descriptor needs
// patching. They see a matrix as overlapping windows of `kBoxRows` rows. They take the window that ends with the wanted
// rows, and start the box part of the way into it, which leaves the rest of the box out of bounds.

template <int kBoxRows>
class RaggedStore {
 public:
  RaggedStore() = default;
  explicit RaggedStore(const MatrixView& view) : windows_(make_window_map(view, kBoxRows, -kBoxRows)) {}

  CUTLASS_DEVICE void operator()(Corner at, int rows, const void* from) const {
    cute::SM90_TMA_STORE_4D::copy(&windows_, from, at.column, kBoxRows - rows, at.row + rows, at.matrix);
  }

 private:
  CUtensorMap windows_;
};

// A load faults if its descriptor starts in unmapped memory, so here no window may start before the first row.
template <int kBoxRows>
class RaggedLoad {
 public:
  RaggedLoad() = default;
  explicit RaggedLoad(const MatrixView& view)
      : windows_(make_window_map(view, kBoxRows, 0)), lines_(make_tensor_map(view, 1)) {}

  // The box's other lines become zero.
  CUTLASS_DEVICE void operator()(Corner at, int rows, uint8_t* to, Barrier& barrier, bool multicast) const {
    if (const int window = at.row + rows - kBoxRows; window < 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int line = 0; line < kBoxRows; ++line) {
        const int row = line < rows ? at.row + line : -1;
        tma_load(lines_, {at.column, row, at.matrix}, to + line * kLineBytes, barrier, multicast);
      }
    } else if (multicast) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&windows_, barrier.word(), kBothBlocks, kNormalEviction, to, at.column,
                                             kBoxRows - rows, window, at.matrix);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&windows_, barrier.word(), kNormalEviction, to, at.column, kBoxRows - rows, window,
                                   at.matrix);
    }
  }

 private:
  CUtensorMap windows_, lines_;
};

}  // namespace jax_cutlass::sm90
