// Shares out a row of a tile among an epilogue's threads, and moves a thread's part of it.
#pragma once

#include "kernels/arch/ptx.cuh"
#include "kernels/mma/tile_terms.cuh"

namespace jax_cutlass::mma {

// With `kAdjacent` a thread has 8 adjacent columns, which needs rows that are multiples of 8 long. Otherwise a warp
// takes a row, 32 columns at a time, which suits any length and atomic adds.
template <class Element, int kChannels, bool kAdjacent>
class Columns {
  static constexpr int kStride = kAdjacent ? 1 : 32;

 public:
  static constexpr int kCount = kAdjacent ? 8 : kChannels / 32;

  struct Values {
    float values[kCount];

    CUTLASS_DEVICE float& operator[](int i) { return values[i]; }
    CUTLASS_DEVICE float operator[](int i) const { return values[i]; }
  };

  // The strip's `width` is `kChannels` or half that. A row has a power of two of threads, so some may get no columns.
  CUTLASS_DEVICE Columns(int n, int strip, int width)
      : lane_bits_(count_lane_bits(width)),
        channel_((threadIdx.x & (lanes() - 1)) * (kAdjacent ? 8 : 1)),
        column_(strip * width + channel_),
        left_(min(n - strip * width, width) - channel_) {}

  // These return how many threads share a row, which of the rows that are written at once is this thread's, and how
  // many those are.
  CUTLASS_DEVICE int lanes() const { return 1 << lane_bits_; }
  CUTLASS_DEVICE int own_row() const { return threadIdx.x >> lane_bits_; }
  CUTLASS_DEVICE int rows_at_once(int threads) const { return threads >> lane_bits_; }

  CUTLASS_DEVICE bool is_first() const { return channel_ == 0; }
  CUTLASS_DEVICE bool has(int i) const { return (kAdjacent ? 0 : i * kStride) < left_; }

  // Reads from a row of the tile in shared memory.
  CUTLASS_DEVICE Values read(const float* row) const {
    const float* own = row + channel_;
    if constexpr (kAdjacent) {
      return joined(reinterpret_cast<const float4*>(own)[0], reinterpret_cast<const float4*>(own)[1]);
    } else {
      return each([&](int i) { return has(i) ? own[i * kStride] : 0.f; });
    }
  }

  // `row` is the index of a row's first element.
  CUTLASS_DEVICE Values load(const FloatArray& array, int64_t row) const {
    const int64_t first = row + column_;
    if constexpr (kAdjacent) {
      return joined(array.load4<Element>(first), array.load4<Element>(first + 4));
    } else {
      return each([&](int i) { return has(i) ? array.load<Element>(first + i * kStride) : 0.f; });
    }
  }

  CUTLASS_DEVICE void store(const FloatArray& array, int64_t row, const Values& v) const {
    const int64_t first = row + column_;
    if constexpr (!kAdjacent) {
      for_each([&](int i) { array.store<Element>(first + i * kStride, v[i]); });
    } else if (array.is_wide<Element>()) {
      array.store4<Element>(first, {v[0], v[1], v[2], v[3]});
      array.store4<Element>(first + 4, {v[4], v[5], v[6], v[7]});
    } else {
      *reinterpret_cast<uint4*>(static_cast<Element*>(array.data) + first) = {
          pack<Element>(v[0], v[1]), pack<Element>(v[2], v[3]), pack<Element>(v[4], v[5]), pack<Element>(v[6], v[7])};
    }
  }

  CUTLASS_DEVICE void add_atomically(const FloatArray& array, int64_t row, const Values& v) const {
    for_each([&](int i) { ptx::atomic_add(static_cast<float*>(array.data) + row + column_ + i * kStride, v[i]); });
  }

  template <class Value>
  static CUTLASS_DEVICE Values each(Value value) {
    Values values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = value(i);
    return values;
  }

  // Skips the columns that the row lacks.
  template <class Function>
  CUTLASS_DEVICE void for_each(Function function) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) function(i);
    }
  }

 private:
  static CUTLASS_DEVICE int count_lane_bits(int width) {
    // A width of three times a power of two has its lowest bit two places under the next power.
    return kAdjacent ? __ffs(width / 8) - 1 + 2 * (kChannels % 3 == 0) : 5;
  }
  static CUTLASS_DEVICE Values joined(float4 a, float4 b) { return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}; }

  int lane_bits_, channel_, column_, left_;
};

}  // namespace jax_cutlass::mma
