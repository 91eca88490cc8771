// Copies quantized operands and their scales into a stage.
//
// Dequantizing leaves few instructions to spare. So every address is a constant away from one that a thread keeps.
// Those are `opaque`, or the compiler would work them out again at each use.
#pragma once

#include "kernels/mma/params.cuh"

namespace jax_cutlass::mma {

// Lays out rows of `kRowBytes` so that their runs of `kRunBytes` are spread over the banks: 16 suits ldmatrix, and 128
// moves nothing. Padding would do that too, but copies to rows that are not 128-byte aligned fetch half as much again
// from L2.
template <int kRowBytes, int kRunBytes>
struct SwizzledRows {
  static constexpr int kBytesPerRow = kRowBytes;
  static_assert(kRowBytes % 128 == 0, "a quantized stage's rows must be multiples of 128 bytes long");

  static CUTLASS_DEVICE uint32_t offset(uint32_t row, uint32_t byte) { return moved(0, row, byte); }

  // Moves on from an offset, by rows and bytes that have no bit in common with its own.
  static CUTLASS_DEVICE uint32_t moved(uint32_t offset, uint32_t rows, uint32_t bytes) {
    return (offset ^ (rows * kRunBytes ^ bytes) % 128) + rows * kRowBytes + bytes / 128 * 128;
  }
};

// Copies a stage's worth of each of `kRows` rows at every step.
template <class Shape, int kRows, class Layout, bool kReadOnce>
class RowStream {
  static constexpr int kRowBytes = Layout::kBytesPerRow;
  static constexpr int kThreadsPerRow = kRowBytes / 16, kRowsPerPass = Shape::kThreads / kThreadsPerRow;
  static constexpr int kPasses = ceil_div(kRows, kRowsPerPass);
  static_assert(Shape::kThreads % kThreadsPerRow == 0, "a block's threads must load a whole number of rows at once");

 public:
  static constexpr int kBytes = kRows * kRowBytes;

  // `start(row)` points to each of the first `rows`, which are `length` bytes long.
  template <class Start>
  CUTLASS_DEVICE RowStream(int first_step, int rows, int length, Start start) {
    const int row = threadIdx.x / kThreadsPerRow, byte = threadIdx.x % kThreadsPerRow * 16;
    target_ = ptx::opaque(Layout::offset(row, byte));
    rows_left_ = ptx::opaque(rows - row);
    bytes_left_ = length - first_step * kRowBytes - byte;
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* first = start(min(row + pass * kRowsPerPass, rows - 1));
      sources_[pass] = ptx::offset_now(first, first_step * kRowBytes + byte, 1);
    }
  }

  // Past the end of k come zeros. Missing rows keep whatever the stage held, which reaches only their own results.
  CUTLASS_DEVICE void load_next(char* stage) {
    const uint32_t first = ptx::shared_address(stage) + target_, target = kReadOnce ? ptx::opaque(first) : first;
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (kReadOnce) {
        static_assert(kRows % kRowsPerPass == 0, "a stage's weights must divide evenly among the block's threads");
        ptx::copy_async_once(Layout::moved(target, pass * kRowsPerPass, 0), sources_[pass], bytes_left_ > 0);
      } else if (pass * kRowsPerPass < rows_left_) {
        ptx::copy_async(Layout::moved(target, pass * kRowsPerPass, 0), sources_[pass], bytes_left_ > 0);
      }
      sources_[pass] = ptx::offset_now(sources_[pass], kRowBytes, 1);
    }
    bytes_left_ -= kRowBytes;
  }

 private:
  const char* sources_[kPasses];
  uint32_t target_;
  int rows_left_, bytes_left_;
};

// Copies a tile's weights, which have a row for every `kChannelsPerRow` channels. Channels past the last repeat the
// first.
template <class Shape, int kChannelsPerRow, class Layout>
struct WeightStream : RowStream<Shape, Shape::kChannels / kChannelsPerRow, Layout, Shape::kReadsWeightsOnce> {
  CUTLASS_DEVICE WeightStream(const Params& p, const Tile& tile, int first_step)
      : WeightStream::RowStream(first_step, Shape::kChannels / kChannelsPerRow, 2 * p.w_pitch, [&](int row) {
          const Channel channel(p, Shape::kChannels, tile.strip, row * kChannelsPerRow);
          const int64_t own = channel.column < p.n ? channel.column / kChannelsPerRow : 0;
          return static_cast<const char*>(channel.is_up ? p.w_up : p.w) +
                 2 * (tile.group * p.w_stride + own * p.w_pitch);
        }) {}
};

// Copies a tile's rows of x, whose elements have `kBytes`. A dropped row reads row 0, if there is one.
template <class Shape, int kBytes, class Layout>
struct TokenStream : RowStream<Shape, Shape::kTokens, Layout, /*kReadOnce=*/false> {
  CUTLASS_DEVICE TokenStream(const Params& p, const Tile& tile, int first_step)
      : TokenStream::RowStream(first_step, tile.rows, p.x_rows > 0 ? p.k * kBytes : 0, [&](int row) {
          return static_cast<const char*>(p.x) +
                 int64_t{max(source_row<Shape::kWaits>(p, tile.first_row + row), 0)} * p.k * kBytes;
        }) {}
};

// Copies the FP8 scales of `kRows` tokens, or strips of 16 channels, as `[block][row]`. A thread copies one at most.
template <class Shape, int kRows>
class ScaleStream {
  static constexpr int kBlocks = Shape::kDepth / kFp8Block;
  static_assert(kBlocks > 0 && kBlocks * kRows <= Shape::kThreads,
                "FP8 needs whole blocks, and a thread for each scale");

 public:
  static constexpr int kBytes = ceil_div(kBlocks * kRows * 4, 128) * 128;

  static CUTLASS_DEVICE int row() { return threadIdx.x % kRows; }
  static CUTLASS_DEVICE int offset(int row, int k) { return 4 * (k / kFp8Block * kRows + row); }

  // `first` is the first scale of this thread's `row()`, or null if it has none. The others are `stride` apart.
  CUTLASS_DEVICE ScaleStream(const Params& p, int first_step, const float* first, int stride) : stride_(stride) {
    const int block = first_step * kBlocks + threadIdx.x / kRows;
    source_ = first + int64_t{block} * stride;
    k_left_ = first ? p.k - block * kFp8Block : 0;
  }

  CUTLASS_DEVICE void load_next(char* scales) {
    if (threadIdx.x < kBlocks * kRows) {
      ptx::copy_word_async(ptx::shared_address(scales) + 4 * threadIdx.x, source_, k_left_ > 0);
    }
    source_ += int64_t{kBlocks} * stride_;
    k_left_ -= Shape::kDepth;
  }

 private:
  const float* source_;
  int stride_, k_left_;
};

}  // namespace jax_cutlass::mma
