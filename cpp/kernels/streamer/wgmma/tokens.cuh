// Brings a tile's rows of x to the start of each stage, as swizzled panels of 128-byte lines.
#pragma once

#include "kernels/arch/tma.cuh"
#include "kernels/streamer/wgmma/ring.cuh"

namespace jax_cutlass::streamer {

// A dense product's rows come by TMA. Other rows are gathered, or fewer than a box has, so `cp.async` brings just
// those.
inline bool copies_tokens(const Params& p) { return p.gather || p.groups.sizes || p.row_groups || p.x_rows == 0; }

// TMA fills with zeros more slowly than it loads, so a box is no taller than a group.
CUTLASS_HOST_DEVICE int box_rows(const Params& p, int tokens) { return cute::min(p.equal_rows, tokens); }

// Loads one tile's rows, either way. In a copying warp, eight lanes take a line, and addresses are made ready
// beforehand.
template <class Shape, int kElementBytes>
class TokenLoader {
  static constexpr int kRowBytes = Shape::kDepth * kElementBytes, kPanels = kRowBytes / kLineBytes;
  static constexpr int kRowsPerPass = 4 * Shape::kCopiers, kPasses = Shape::kTokens / kRowsPerPass;

 public:
  static constexpr int kPanelBytes = Shape::kTokens * kLineBytes, kBytes = kPanels * kPanelBytes;

  static CUTLASS_DEVICE int box_bytes(const Params& p) { return box_rows(p, Shape::kTokens) * kRowBytes; }

  static CUTLASS_DEVICE void load_boxes(const CUtensorMap& boxes, const Tile& tile, int step, uint8_t* stage,
                                        Barrier& barrier) {
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      sm90::tma_load(boxes, {(step * kPanels + panel) * kLineBytes / 2, tile.first_row}, stage + panel * kPanelBytes,
                     barrier);
    }
  }

  // Prepares to copy the tile's first `rows`. A dropped row reads row 0, and reaches only its own results.
  CUTLASS_DEVICE TokenLoader(const mma::Params& p, const Tile& tile, int rows, int step)
      : rows_(p.x_rows > 0 ? rows : 0) {
    const int line = threadIdx.x % (32 * Shape::kCopiers) / 8, chunk = lane() % 8, pitch = p.k * kElementBytes;
    const int byte = step * kRowBytes + 16 * chunk;
    bytes_left_ = pitch - byte;
    own_rows_ = rows_ - line;
    to_ = sm90::swizzled(line, chunk);
    int sources[kPasses];  // All are asked for before the first is waited for.
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      sources[pass] = source_row(p, tile.first_row + min(pass * kRowsPerPass + line, tile.rows - 1));
    }
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      from_[pass] = ptx::offset_now(static_cast<const char*>(p.x) + byte, max(sources[pass], 0), pitch);
    }
  }

  // Rows that the tile lacks become zero, or keep whatever the stage held.
  CUTLASS_DEVICE void copy_next(uint32_t stage) {
    int live_rows[kPanels];
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) live_rows[panel] = panel * kLineBytes < bytes_left_ ? own_rows_ : 0;
    bytes_left_ -= kRowBytes;
    const uint32_t to[] = {stage + to_, stage + (to_ ^ 4 * 16)};  // The swizzle turns with a row's place among eight.
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsPerPass;
      if (pass % 2 == 0 && row >= rows_) break;
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_async(to[row / 4 % 2] + row * kLineBytes + panel * kPanelBytes, from_[pass] + panel * kLineBytes,
                        row < live_rows[panel]);
      }
    }
    if (rows_ == 0) return;
    CUTLASS_PRAGMA_UNROLL
    for (const char*& from : from_) from = ptx::offset_now(from, kRowBytes, 1);
  }

 private:
  const char* from_[kPasses];
  int rows_, own_rows_, bytes_left_;
  uint32_t to_;
};

}  // namespace jax_cutlass::streamer
