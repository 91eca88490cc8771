// A patch is 32 rows of one 64-column panel, spread over a consumer's registers as wgmma leaves it: transposed.
// A thread has 2 columns, 8 apart, of 8 rows.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/persistent/mainloop.cuh"

namespace jax_cutlass::persistent {

struct Patch {
  static constexpr int kSize = kPieceRows * kPanel / kWarpgroup;
  static constexpr int kOwnRows = kSize / 2;

  float values[kSize];

  CUTLASS_DEVICE float& operator[](int i) { return values[i]; }
  CUTLASS_DEVICE float operator[](int i) const { return values[i]; }

  // Which of this thread's rows and columns value `i` is in, and where those lie in the patch.
  static constexpr int own_row(int i) { return i / 4 * 2 + i % 2; }
  static constexpr int own_column(int i) { return i / 2 % 2; }
  static CUTLASS_DEVICE int row(int own_row) { return own_row / 2 * 8 + lane() % 4 * 2 + own_row % 2; }
  static CUTLASS_DEVICE int column(int own_column) { return warp() * 16 + own_column * 8 + lane() / 4; }
  static CUTLASS_DEVICE int warp() { return threadIdx.x / 32 % kWarpsPerWarpgroup; }

  // Patch `index`, as `BlockTile::patches` counts them. Registers cannot be indexed at run time, so this branches.
  template <TileLayout kLayout>
  static CUTLASS_DEVICE Patch of(const Accumulators& sums, int index) {
    constexpr int kPanels = BlockTile<kLayout>::kPanelsPerConsumer;
    Patch patch;
    auto take = [&](int constant) {
      const int first = constant % kPanels * (kAccumulators / kPanels) + constant / kPanels * kSize;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSize; ++i) patch[i] = sums[first + i];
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
    return patch;
  }
};

// Half a patch in 16 bits: its first or last 16 rows, which one instruction moves.
template <class Element>
struct HalfPatch {
  static constexpr int kSize = Patch::kSize / 2;

  uint32_t words[kSize / 2];

  static CUTLASS_DEVICE HalfPatch filled(float value) {
    const uint32_t word = pack<Element>(value, value);
    return {word, word, word, word};
  }

  CUTLASS_DEVICE float operator[](int i) const {
    const float2 pair = unpack<Element>(words[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }
};

// This thread's part in moving patches to and from pieces.
class PatchCopy {
 public:
  // In 16 bits a patch is one piece, and `stmatrix` and `ldmatrix` transpose it on the way.
  template <class Element>
  CUTLASS_DEVICE void store(const HalfPatch<Element>& values, uint8_t* piece, int half) const {
    const uint32_t* words = values.words;
    cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], matrix_row(piece, half));
  }

  template <class Element>
  CUTLASS_DEVICE HalfPatch<Element> load(uint8_t* piece, int half) const {
    HalfPatch<Element> values;
    uint32_t* words = values.words;
    cute::SM75_U16x8_LDSM_T::copy(matrix_row(piece, half), words[0], words[1], words[2], words[3]);
    return values;
  }

  template <class Element>
  CUTLASS_DEVICE void store(const Patch& patch, uint8_t* piece) const {
    HalfPatch<Element> halves[2];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Patch::kSize; i += 2) halves[i / 8].words[i % 8 / 2] = pack<Element>(patch[i], patch[i + 1]);
    store(halves[0], piece, 0);
    store(halves[1], piece, 1);
  }

  template <class Element>
  CUTLASS_DEVICE Patch load(uint8_t* piece) const {
    const HalfPatch<Element> halves[2] = {load<Element>(piece, 0), load<Element>(piece, 1)};
    Patch patch;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Patch::kSize; ++i) patch[i] = halves[i / 8][i % 8];
    return patch;
  }

  // In float32 it is two pieces side by side, and a warp's columns all lie in one of them.
  static CUTLASS_DEVICE void store_float32(const Patch& patch, uint8_t* left, uint8_t* right) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Patch::kSize; ++i) float32_at(left, right, i) = patch[i];
  }

  static CUTLASS_DEVICE Patch load_float32(uint8_t* left, uint8_t* right) {
    Patch patch;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Patch::kSize; ++i) patch[i] = float32_at(left, right, i);
    return patch;
  }

 private:
  CUTLASS_DEVICE cute::uint128_t& matrix_row(uint8_t* piece, int half) const {
    return *reinterpret_cast<cute::uint128_t*>(piece + matrix_row_offset_ + half * 16 * kLineBytes);
  }

  static CUTLASS_DEVICE float& float32_at(uint8_t* left, uint8_t* right, int i) {
    const int own = Patch::own_row(i), column = Patch::column(Patch::own_column(i)) % 32;
    const int offset = swizzled(Patch::row(own % 2), column / 4) + own / 2 * 8 * kLineBytes + column % 4 * 4;
    return *reinterpret_cast<float*>((Patch::warp() < 2 ? left : right) + offset);
  }

  const uint32_t matrix_row_offset_ =
      ptx::opaque(swizzled(lane() / 16 * 8 + lane() % 8, 2 * Patch::warp() + lane() / 8 % 2));
};

}  // namespace jax_cutlass::persistent
