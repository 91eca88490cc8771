// Lays out one operand's share of a stage in shared memory, and has a block fill it.
#pragma once

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/swizzle.hpp>

#include "kernels/arch/pdl.cuh"
#include "kernels/arch/ptx.cuh"

namespace jax_cutlass::mma {

// Loads only move bits, so they need not know bfloat16 from float16. A float32 is two of these words.
using Bits16 = uint16_t;

// A source is what a thread copies on one pass.
struct Source {
  const Bits16* address;
  bool valid;          // If not, the copy writes zeros and reads nothing.
  bool needed = true;  // If not, it may leave the stage as it is.
};

// An element has `kWords` words, and `Columns` counts words. Float32 is rounded for the tensor cores as it is read.
// Unless `kKMajor`, each row is one k.
template <int Rows, int Columns, int Threads, int Vector, int kWords, bool kKMajor>
struct StageMatrix {
  static constexpr int kBytes = Rows * Columns * sizeof(Bits16);
  static_assert(kBytes % 128 == 0, "the swizzle needs every stage to start on a 128-byte boundary");

  // A thread keeps to one column, and comes back for a new row on each pass.
  static constexpr int kThreadsPerRow = Columns / Vector;
  static constexpr int kRowsPerPass = Threads / kThreadsPerRow;
  static constexpr int kPasses = (Rows + kRowsPerPass - 1) / kRowsPerPass;
  static_assert(Threads % kThreadsPerRow == 0, "a block's threads must load a whole number of a stage's rows at once");

  CUTLASS_DEVICE static int column() { return threadIdx.x % kThreadsPerRow * Vector; }
  CUTLASS_DEVICE static int row(int pass) { return threadIdx.x / kThreadsPerRow + pass * kRowsPerPass; }

  // Starts this thread's copies, of `source_of(pass)` for each pass.
  template <bool ReadOnce, bool kWaits, class SourceOf>
  CUTLASS_DEVICE static void fill(char* stage, SourceOf source_of) {
    if constexpr (Vector == 1) {
      // cp.async moves no less than 4 bytes. These loads go through registers, all before the first store waits.
      static_assert(Rows % kRowsPerPass == 0, "narrow loads need a whole number of passes");
      Bits16 values[kPasses];
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Source source = source_of(pass);
        values[pass] = source.valid && source.needed ? load_operand<kWaits>(source.address) : Bits16{0};
      }
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        *at(stage, pass * kRowsPerPass / 8 * 8, row(0) + pass * kRowsPerPass % 8, column()) = values[pass];
      }
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Source source = source_of(pass);
        if (!source.needed) continue;
        // This is `at`, with the swizzle applied last for the sake of `copy_async_once`.
        const int element = (row(0) + pass * kRowsPerPass % 8) * Columns + column();
        const uint32_t swizzled = (ptx::shared_address(stage) + 2 * element) ^ 2 * (Swizzle::apply(element) ^ element);
        const uint32_t target = swizzled + 2 * (pass * kRowsPerPass / 8 * 8) * Columns;
        if constexpr (ReadOnce) {
          ptx::copy_async_once(target, source.address, source.valid);
        } else {
          ptx::copy_async(target, source.address, source.valid);
        }
      }
    }
  }

  // Reads four 8x8 blocks into fragments. Lane `i` names the start of row `i % 8` of block `i / 8`, counting rows
  // from `base_row`, a multiple of 8.
  template <class Ldmatrix>
  CUTLASS_DEVICE static void read(char* stage, int base_row, int row, int column, uint32_t (&to)[4]) {
    const Bits16* source = at(stage, base_row, row, column);
    Ldmatrix::copy(*reinterpret_cast<const cute::uint128_t*>(source), to[0], to[1], to[2], to[3]);
    if constexpr (kWords == 2) {
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t& word : to) word = ptx::round_for_tf32(word);
    }
  }

  // Reads and transposes 4 rows by 8 columns of float32, which ldmatrix cannot. `row` is a multiple of 4.
  CUTLASS_DEVICE static uint32_t read_turned(char* stage, int row, int column) {
    const int lane = threadIdx.x % 32;
    return ptx::round_for_tf32(*reinterpret_cast<const uint32_t*>(at(stage, row, lane % 4, 2 * (column + lane / 4))));
  }

 private:
  // The pattern repeats every 8 rows. Keeping `base_row` out of it lets the compiler fold it into an instruction.
  CUTLASS_DEVICE static Bits16* at(char* stage, int base_row, int row, int column) {
    return reinterpret_cast<Bits16*>(stage) + base_row * Columns + Swizzle::apply(row * Columns + column);
  }

  // Spreads the same 16 bytes of eight consecutive rows over all the banks, or the same 32 bytes of four.
  static constexpr int kChunkBits = cute::log_2(static_cast<unsigned>(Columns / 8));
  static constexpr bool kTurnsFloats = kWords == 2 && !kKMajor;
  using Swizzle =
      cute::Swizzle<cute::min(kChunkBits, 3) - kTurnsFloats, 3 + kTurnsFloats, cute::max(kChunkBits, 3) - kTurnsFloats>;
};

}  // namespace jax_cutlass::mma
