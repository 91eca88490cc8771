// Loads the operands of a sum of outer products. Their rows run along k, so a stage is [depth][width] for both.
#pragma once

#include "kernels/mma/operands.cuh"
#include "kernels/tiled/params.cuh"

namespace jax_cutlass::tiled {

template <class Shape, int kWidth>
class OuterColumns {
  static constexpr int kWords = Shape::Recipe::kWords;
  using Stage = StageMatrix<Shape::kDepth, kWidth * kWords, Shape::kThreads, Shape::kVector, kWords, /*kKMajor=*/false>;

 public:
  static constexpr int kStageBytes = Stage::kBytes;

  CUTLASS_DEVICE OuterColumns(const OuterFactor& factor, int first_column)
      : first_(static_cast<const Bits16*>(factor.data) + first_column * kWords + Stage::column()),
        pitch_(factor.pitch * kWords),
        has_column_(Stage::column() / kWords < factor.columns - first_column) {}

  // Lane `i` names the factor's row for row `i` of the stage, or -1 for zeros.
  CUTLASS_DEVICE void load(char* stage, int named) const {
    Stage::template fill</*ReadOnce=*/false, Shape::kWaits>(stage, [&](int pass) {
      const int row = __shfl_sync(kAllLanes, named, Stage::row(pass));
      return Source{.address = first_ + int64_t{row} * pitch_,
                    .valid = has_column_ && row >= 0,
                    .needed = Stage::kRowsPerPass <= Shape::kDepth || Stage::row(pass) < Shape::kDepth};
    });
  }

  // Reads what `Tokens::two_fragments` does, from the transposed layout.
  CUTLASS_DEVICE static void two_fragments(char* stage, int token, int k, uint32_t (&b)[4]) {
    const int lane = threadIdx.x % 32;
    if constexpr (kWords == 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) b[i] = Stage::read_turned(stage, k / 2 + i % 2 * 4, token + i / 2 * 8);
    } else {
      Stage::template read<cute::SM75_U16x8_LDSM_T>(stage, k, lane % 16, token + lane / 16 * 8, b);
    }
  }

 private:
  const Bits16* first_;
  int pitch_;
  bool has_column_;
};

// `a`'s columns take the place of tokens, and `b`'s lie in a stage as [k, n] weights do.
template <class Element, class Shape>
class OuterOperands {
  using TokenColumns = OuterColumns<Shape, Shape::kTokens>;
  using ChannelColumns = OuterColumns<Shape, Shape::kChannels>;
  static_assert(Shape::kDepth <= 32, "a warp needs a lane for each of a stage's rows");

 public:
  static constexpr int kStageBytes = ChannelColumns::kStageBytes + TokenColumns::kStageBytes;

  // The sum runs over the work rows `[rows.x, rows.y)`.
  CUTLASS_DEVICE OuterOperands(const OuterProduct& product, const Tile& tile, int2 rows, int first_step)
      : product_(product), a_(product.a, tile.first_row), b_(product.b, tile.strip * Shape::kChannels), rows_(rows) {
    fetch_indices(first_step);
  }

  // A row that either index drops is zero in both factors, since 0 times a stray NaN would be NaN.
  CUTLASS_DEVICE void load(char* stage, int step) {
    const bool live = in_range(a_row_, product_.a.rows) && in_range(b_row_, product_.b.rows);
    b_.load(stage, live ? b_row_ : -1);
    // Without this, ptxas works out all the addresses at once, and spills.
    if constexpr (Shape::kVector == 1) __syncwarp();
    a_.load(stage + ChannelColumns::kStageBytes, live ? a_row_ : -1);
    fetch_indices(step + 1);
  }

  static CUTLASS_DEVICE auto slice(char* stage, int k) {
    return Slice<Element, Shape>::template read<Weights16<Shape>, TokenColumns>(stage, k);
  }

 private:
  // Indices are fetched a step ahead, so that nobody waits for them.
  CUTLASS_DEVICE void fetch_indices(unsigned step) {
    const unsigned offset = step * Shape::kDepth + threadIdx.x % 32;
    const bool exists = offset < unsigned(rows_.y - rows_.x);
    const int row = rows_.x + offset;
    a_row_ = !exists ? -1 : product_.a.index ? __ldg(product_.a.index + row) : row;
    b_row_ = !exists ? -1 : product_.b.index ? __ldg(product_.b.index + row) : row;
  }

  const OuterProduct& product_;
  TokenColumns a_;
  ChannelColumns b_;
  int2 rows_;
  int a_row_, b_row_;
};

}  // namespace jax_cutlass::tiled
