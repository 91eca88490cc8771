// Takes a consumer's store tiles from shared memory to the outputs: by TMA in the background, or row by row for a
// scatter.
#pragma once

#include "kernels/arch/tma.cuh"
#include "kernels/persistent/epilogue/fragment.cuh"

namespace jax_cutlass::persistent {

// A store tile is 32 lines of shared memory that one TMA store takes. This says where it goes.
struct StoreTile {
  int first_row, rows;  // None are written unless `rows` is positive.
  int first_column, matrix;

  // Returns the store tile that starts at `row` of this block's rows.
  template <TileLayout kLayout>
  static CUTLASS_DEVICE StoreTile at(const BlockTile<kLayout>& tile, int row, int column, int matrix = 0) {
    return {tile.own_first_row() + row, min(tile.own_rows() - row, kStoreTileRows), column, matrix};
  }
};

struct Output {
  RaggedStore<kStoreTileRows> box;

  Output() = default;
  explicit Output(const MatrixView& view) : box(view) {}

  // One thread does this, inside `StoreTileWriter::publish`.
  CUTLASS_DEVICE void store(const StoreTile& store_tile, const uint8_t* data) const {
    if (store_tile.rows > 0)
      box({store_tile.first_column, store_tile.first_row, store_tile.matrix}, store_tile.rows, data);
  }
};

// This is a consumer's ring of store tiles. All of its threads make every call.
class StoreTileWriter {
 public:
  CUTLASS_DEVICE StoreTileWriter(SharedStorage& shared, int consumer) : shared_(shared), consumer_(consumer) {}

  // Waits until TMA has read the next `kCount` slots.
  template <int kCount>
  CUTLASS_DEVICE void acquire() const {
    cute::tma_store_wait<kStoreSlots - kCount>();
    sync();
  }

  // Returns the memory of the acquired slot `i`.
  CUTLASS_DEVICE uint8_t* operator[](int i) const { return shared_.store_tiles[consumer_][(next_ + i) % kStoreSlots]; }

  // Has one thread call `store(i, data)` for each slot, once all threads have written it.
  template <int kCount, class Store>
  CUTLASS_DEVICE void publish(Store store) {
    ptx::fence_async_proxy();
    sync();
    if (issues_ && cute::elect_one_sync()) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        store(i, (*this)[i]);
        cute::tma_store_arrive();
      }
    }
    next_ += kCount;
  }

  CUTLASS_DEVICE void sync() const { ptx::sync(1 + consumer_, kWarpgroup); }

  // Waits until TMA has read everything, in the warp that issued the stores.
  static CUTLASS_DEVICE void drain() { cute::tma_store_wait<0>(); }

 private:
  SharedStorage& shared_;
  const int consumer_;
  const bool issues_ = uniform(Fragment::warp()) == 0;
  uint32_t next_ = 0;
};

// Sends output row `i` to row `index[i]`. With `written` the indices are unique, and it marks the rows that they
// reach. Without, rows are added atomically to a float32 output.
struct Scatter {
  const int* index;
  uint8_t* written;
  MatrixView out;
  FloatArray c;  // This is added to unique rows, times `beta`.

  static constexpr int kRowsPerPass = kWarpgroup / 8, kPasses = kStoreTileRows / kRowsPerPass;

  // A thread writes a chunk of these rows of `out`, for one store tile. They may be out of range.
  struct Targets {
    int rows[kPasses];
  };

  CUTLASS_DEVICE Targets targets(const StoreTile& store_tile) const {
    Targets targets;
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      targets.rows[pass] = line(pass) < store_tile.rows ? index[store_tile.first_row + line(pass)] : -1;
    }
    return targets;
  }

  // A whole consumer does this.
  template <class Element>
  CUTLASS_DEVICE void store(const Targets& targets, int first_column, const uint8_t* data, float beta) const {
    const bool is_float32 = out.element_bytes == 4;
    const int chunk = threadIdx.x % 8, column = first_column + chunk * (is_float32 ? 4 : 8);
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = targets.rows[pass];
      if (!in_range(row, out.rows) || column >= out.columns) continue;
      uint4 words = *reinterpret_cast<const uint4*>(data + swizzled(line(pass), chunk));
      char* address = out.data + row * out.row_pitch + int64_t(column) * out.element_bytes;
      if (!written) {
        ptx::atomic_add(reinterpret_cast<float*>(address), reinterpret_cast<float4&>(words));
        continue;
      }
      if (column == 0) written[row] = 1;
      if (c && beta != 0) add_c<Element>(words, int64_t(row) * out.columns + column, is_float32, beta);
      *reinterpret_cast<uint4*>(address) = words;
    }
  }

 private:
  static CUTLASS_DEVICE int line(int pass) { return pass * kRowsPerPass + threadIdx.x % kWarpgroup / 8; }

  template <class Element>
  CUTLASS_DEVICE void add_c(uint4& words, int64_t first, bool is_float32, float beta) const {
    if (is_float32) {
      float4& values = reinterpret_cast<float4&>(words);
      values = axpy(beta, c.load4<Element>(first), values);
      return;
    }
    auto add = [&](uint32_t& low, uint32_t& high, int offset) {
      const float2 a = unpack<Element>(low), b = unpack<Element>(high);
      const float4 sum = axpy(beta, c.load4<Element>(first + offset), {a.x, a.y, b.x, b.y});
      low = pack<Element>(sum.x, sum.y);
      high = pack<Element>(sum.z, sum.w);
    };
    add(words.x, words.y, 0);
    add(words.z, words.w, 4);
  }
};

}  // namespace jax_cutlass::persistent
