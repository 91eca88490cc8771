// A fragment is 32 rows of one 64-column panel, spread over a consumer's registers as wgmma leaves it: transposed.
// A thread has 2 columns, 8 apart, of 8 rows.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/persistent/pipeline.cuh"

namespace jax_cutlass::persistent {

struct Fragment {
  static constexpr int kSize = kStoreTileRows * kPanel / kWarpgroup;
  static constexpr int kOwnRows = kSize / 2;

  float values[kSize];

  CUTLASS_DEVICE float& operator[](int i) { return values[i]; }
  CUTLASS_DEVICE float operator[](int i) const { return values[i]; }

  // These return which of this thread's rows and columns value `i` is in, and where those lie in the fragment.
  static constexpr int own_row(int i) { return i / 4 * 2 + i % 2; }
  static constexpr int own_column(int i) { return i / 2 % 2; }
  static CUTLASS_DEVICE int row(int own_row) { return own_row / 2 * 8 + lane() % 4 * 2 + own_row % 2; }
  static CUTLASS_DEVICE int column(int own_column) { return warp() * 16 + own_column * 8 + lane() / 4; }
  static CUTLASS_DEVICE int warp() { return threadIdx.x / 32 % kWarpsPerWarpgroup; }

  // Returns fragment `index`, as `BlockTile::fragments` counts them. Registers cannot be indexed at run time, so this
  // branches.
  template <TileLayout kLayout>
  static CUTLASS_DEVICE Fragment of(const Accumulators& accumulators, int index) {
    constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
    Fragment fragment;
    auto take = [&](int constant) {
      const int first = constant % kPanels * (kAccumulators / kPanels) + constant / kPanels * kSize;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSize; ++i) fragment[i] = accumulators[first + i];
    };
    // clang-format off
    switch (index) {
      case 0: take(0); break;
      case 1: take(1); break;
      case 2: take(2); break;
      case 3: take(3); break;
      case 4: take(4); break;
      case 5: take(5); break;
      case 6: take(6); break;
      default: take(7);
    }
    // clang-format on
    return fragment;
  }
};

// This is half a fragment in 16 bits: its first or last 16 rows, which one instruction moves.
template <class Element>
struct HalfFragment {
  static constexpr int kSize = Fragment::kSize / 2;

  uint32_t words[kSize / 2];

  static CUTLASS_DEVICE HalfFragment filled(float value) {
    const uint32_t word = pack<Element>(value, value);
    return {word, word, word, word};
  }

  CUTLASS_DEVICE float operator[](int i) const {
    const float2 pair = unpack<Element>(words[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }
};

// Does this thread's part in moving fragments to and from store tiles.
class FragmentCopy {
 public:
  // In 16 bits a fragment is one store tile, and `stmatrix` and `ldmatrix` transpose it on the way.
  template <class Element>
  CUTLASS_DEVICE void store(const HalfFragment<Element>& values, uint8_t* store_tile, int half) const {
    const uint32_t* words = values.words;
    cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], matrix_row(store_tile, half));
  }

  template <class Element>
  CUTLASS_DEVICE HalfFragment<Element> load(uint8_t* store_tile, int half) const {
    HalfFragment<Element> values;
    uint32_t* words = values.words;
    cute::SM75_U16x8_LDSM_T::copy(matrix_row(store_tile, half), words[0], words[1], words[2], words[3]);
    return values;
  }

  template <class Element>
  CUTLASS_DEVICE void store(const Fragment& fragment, uint8_t* store_tile) const {
    HalfFragment<Element> halves[2];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kSize; i += 2)
      halves[i / 8].words[i % 8 / 2] = pack<Element>(fragment[i], fragment[i + 1]);
    store(halves[0], store_tile, 0);
    store(halves[1], store_tile, 1);
  }

  template <class Element>
  CUTLASS_DEVICE Fragment load(uint8_t* store_tile) const {
    const HalfFragment<Element> halves[2] = {load<Element>(store_tile, 0), load<Element>(store_tile, 1)};
    Fragment fragment;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kSize; ++i) fragment[i] = halves[i / 8][i % 8];
    return fragment;
  }

  // In float32 it is two store tiles side by side, and a warp's columns all lie in one of them.
  static CUTLASS_DEVICE void store_float32(const Fragment& fragment, uint8_t* left, uint8_t* right) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kSize; ++i) float32_at(left, right, i) = fragment[i];
  }

  static CUTLASS_DEVICE Fragment load_float32(uint8_t* left, uint8_t* right) {
    Fragment fragment;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kSize; ++i) fragment[i] = float32_at(left, right, i);
    return fragment;
  }

 private:
  CUTLASS_DEVICE cute::uint128_t& matrix_row(uint8_t* store_tile, int half) const {
    return *reinterpret_cast<cute::uint128_t*>(store_tile + matrix_row_offset_ + half * 16 * kLineBytes);
  }

  static CUTLASS_DEVICE float& float32_at(uint8_t* left, uint8_t* right, int i) {
    const int own = Fragment::own_row(i), column = Fragment::column(Fragment::own_column(i)) % 32;
    const int offset = swizzled(Fragment::row(own % 2), column / 4) + own / 2 * 8 * kLineBytes + column % 4 * 4;
    return *reinterpret_cast<float*>((Fragment::warp() < 2 ? left : right) + offset);
  }

  const uint32_t matrix_row_offset_ =
      ptx::opaque(swizzled(lane() / 16 * 8 + lane() % 8, 2 * Fragment::warp() + lane() / 8 % 2));
};

}  // namespace jax_cutlass::persistent
