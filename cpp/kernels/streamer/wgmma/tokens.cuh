// Brings a tile's rows of x to the start of each stage, as swizzled panels of 128-byte lines.
#pragma once

#include "kernels/arch/tma.cuh"
#include "kernels/streamer/wgmma/ring.cuh"

namespace jax_cutlass::streamer {

// A dense product's come by TMA. Other rows are gathered, or fewer than a box has, so `cp.async` brings just those.
inline bool copies_tokens(const Params& p) { return p.gather || p.groups.sizes || p.x_rows == 0; }

// TMA fills with zeros more slowly than it loads, so a box is no taller than a group.
CUTLASS_HOST_DEVICE int box_rows(const Params& p, int tokens) { return cute::min(p.equal_rows, tokens); }

template <int kTokens, int kDepth, int kElementBytes>
class TokenLoader {
  static constexpr int kRowBytes = kDepth * kElementBytes, kPanels = kRowBytes / kLineBytes;
  static constexpr int kLanesPerRow = kRowBytes / 16, kRowsPerPass = 32 / kLanesPerRow;

 public:
  static constexpr int kPanelBytes = kTokens * kLineBytes, kBytes = kPanels * kPanelBytes;
  static constexpr int kRowsPerLane = ceil_div(kTokens, 32);

  CUTLASS_DEVICE TokenLoader(const Params& p, const CUtensorMap& boxes, const Tile& tile, bool copies)
      : p_(p), boxes_(boxes), copies_(copies), first_row_(tile.first_row), rows_(tile.rows) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = 32 * i + lane();
      sources_[i] = row < tile.rows ? source_row(p, tile.first_row + row) : -1;
    }
  }

  // The row of x for the tile's row `32 * i + lane()`, or -1.
  CUTLASS_DEVICE int source(int i) const { return sources_[i]; }

  CUTLASS_DEVICE int box_bytes() const { return copies_ ? 0 : box_rows(p_, kTokens) * kRowBytes; }

  CUTLASS_DEVICE void load_boxes(int step, uint8_t* stage, Barrier& barrier) const {
    if (copies_) return;
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      sm90::tma_load(boxes_, {(step * kPanels + panel) * kLineBytes / 2, first_row_}, stage + panel * kPanelBytes,
                     barrier);
    }
  }

  // Rows that the tile lacks keep whatever the stage held, which reaches only their own results.
  CUTLASS_DEVICE void copy(int step, uint8_t* stage) const {
    if (!copies_) return;
    const int chunk = lane() % kLanesPerRow, byte = step * kRowBytes + 16 * chunk, pitch = p_.k * kElementBytes;
    const char* first = static_cast<const char*>(p_.x) + byte;
    const uint32_t panel = ptx::shared_address(stage) + chunk / 8 * kPanelBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int eight = 32 * i; eight < min(rows_, 32 * i + 32); eight += 8) {
        CUTLASS_PRAGMA_UNROLL
        for (int pass = 0; pass < 8 / kRowsPerPass; ++pass) {
          const int line = pass * kRowsPerPass + lane() / kLanesPerRow;
          const int source = __shfl_sync(kAllLanes, sources_[i], eight + line);
          ptx::copy_async(panel + eight * kLineBytes + sm90::swizzled(line, chunk % 8),
                          ptx::offset_now(first, source, pitch), source >= 0 && byte < pitch);
        }
      }
    }
  }

 private:
  const Params& p_;
  const CUtensorMap& boxes_;
  bool copies_;
  int first_row_, rows_;
  int sources_[kRowsPerLane];
};

}  // namespace jax_cutlass::streamer
