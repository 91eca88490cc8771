// Holds what an adapter's narrow product and its gradients share. Both stream the wide rows once, past `mma.sync`.
#pragma once

#include "kernels/adapters/adapters.h"
#include "kernels/arch/launch.h"
#include "kernels/common/contract.h"
#include "kernels/mma/ring.cuh"

namespace jax_cutlass::adapters {

using namespace mma;
using Plain = cute::SM75_U32x4_LDSM_N;
using Transposed = cute::SM75_U16x8_LDSM_T;

constexpr int kWarps = 4, kThreads = 32 * kWarps;

template <int Lines, int Columns>
using Staged = StageMatrix<Lines, Columns, kThreads, 8, /*kWords=*/1, /*kKMajor=*/true>;

// A stage has `Rows x Width` of the wide rows. The warps share out `Own` of those, which lie on the MMA's 16-wide side.
template <int Ranks, int Rows, int Width, int Stages, int Own>
struct Shape {
  static constexpr int kRanks = Ranks, kRows = Rows, kWidth = Width, kStages = Stages;
  static constexpr int kTokenWarps = 1, kTokenBlocks = Ranks / 8, kChannelBlocks = Own / kWarps / 16;
  using Wide = Staged<Rows, Width>;

  static CUTLASS_DEVICE int own(int block) { return (threadIdx.x / 32 * kChannelBlocks + block) * 16; }
};

struct Params {
  const Bits16 *wide, *narrow;  // A product's `narrow` is its factor.
  const int *gather, *edges;
  FloatArray out;
  int wide_rows, work_rows, width, rank, ids, experts, choices, matrices;
  int splits;
  bool rank_first;

  // One more id follows the last, and has the rows that are left.
  CUTLASS_DEVICE int edge(int id) const { return id > ids ? work_rows : min(max(edges[id], 0), work_rows); }

  // Returns the row of `wide` for a work row, or -1.
  CUTLASS_DEVICE int source(int row, int end) const {
    if (row >= end) return -1;
    const int index = gather ? gather[row] : row;
    return in_range(index, wide_rows) ? index : -1;
  }
};

// Reads the fragments of 16 x 16 elements whose first, `(line, column)`, is in the operand's lines. The second
// register has the next 8 lines if `kLinesFirst`, and otherwise the next 8 columns.
template <class Stage, class Ldmatrix, bool kLinesFirst>
CUTLASS_DEVICE void read(char* stage, int line, int column, uint32_t (&to)[4]) {
  const int lane = threadIdx.x % 32, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
  Stage::template read<Ldmatrix>(stage, line, lane % 8 + (kLinesFirst ? second : third),
                                 column + (kLinesFirst ? third : second), to);
}

// Adds a slice of 16 along the contracted axis. `wide(block, to)` and `narrow(first rank, to)` read fragments.
template <class S, class Wide, class Narrow>
CUTLASS_DEVICE void add_slice(Accumulators<S>& accumulators, Wide wide, Narrow narrow) {
  uint32_t a[S::kChannelBlocks][4], b[4];
  CUTLASS_PRAGMA_UNROLL
  for (int block = 0; block < S::kChannelBlocks; ++block) wide(block, a[block]);
  CUTLASS_PRAGMA_UNROLL
  for (int eight = 0; eight < S::kTokenBlocks; ++eight) {
    if (eight % 2 == 0) narrow(8 * eight, b);
    CUTLASS_PRAGMA_UNROLL
    for (int block = 0; block < S::kChannelBlocks; ++block) {
      mma_sync<BFloat16>(accumulators[eight][block], a[block], b + eight % 2 * 2);
    }
  }
}

// Copies a window of a matrix that is `rows x columns`, with zeros past its edges.
template <class Stage, int kLines>
CUTLASS_DEVICE void copy_window(char* stage, const Bits16* matrix, int rows, int columns, int row, int column) {
  column += Stage::column();
  Stage::template fill<false, false>(stage, [&](int pass) {
    const int own = row + Stage::row(pass);
    return Source{matrix + int64_t{own} * columns + column, own < rows && column < columns, Stage::row(pass) < kLines};
  });
}

// `factor` is the product's factor, or `splits` stacks of its gradient.
inline Params params_of(const Sorting& sorting, const Tensor& wide, const Tensor& gather, const Tensor& factor,
                        bool rank_first, int splits) {
  const int64_t width = wide.columns(), rank = rank_first ? factor.rows() : factor.columns();
  const int64_t ids = sorting.edges.size() - 1;
  expect(wide, {DType::kBFloat16}, {kAnyLength, width});
  for (const Tensor& index : {gather, sorting.edges}) expect(index, {DType::kInt32}, {kAnyLength});
  require(width == (rank_first ? factor.columns() : factor.rows()), "a factor must be as wide as its rows");
  require(width % 8 == 0 && rank % 8 == 0, "an adapter's width and rank must be multiples of 8");
  require(sorting.choices > 0 && ids > 0 && ids % sorting.choices == 0, "each expert needs an edge for each choice");
  const int64_t experts = ids / sorting.choices;
  require(splits > 0 && factor.matrices() % (splits * experts) == 0 && factor.matrices() <= splits * ids,
          "the factors need a matrix for each adapter and expert");
  return {.wide = wide.as<Bits16>(),
          .gather = gather.as<int>(),
          .edges = sorting.edges.as<int>(),
          .wide_rows = int(wide.rows()),
          .work_rows = int(gather ? gather.size() : wide.rows()),
          .width = int(width),
          .rank = int(rank),
          .ids = int(ids),
          .experts = int(experts),
          .choices = sorting.choices,
          .matrices = int(factor.matrices() / splits),
          .splits = splits,
          .rank_first = rank_first};
}

// Calls `function` with the ranks that a block takes. A higher rank has several blocks, which each read the wide rows.
template <class Function>
void with_ranks(int rank, Function function) {
  if (rank <= 16) return function.template operator()<16>();
  rank <= 32 ? function.template operator()<32>() : function.template operator()<64>();
}

template <class S, class Operands, class Arguments>
void run(Stream stream, void (*kernel)(Arguments), const Arguments& arguments, int64_t blocks, int rank) {
  constexpr int kBytes = S::kStages * Operands::kStageBytes;
  enqueue(stream, "launching an adapter's product", kernel,
          {.blocks = blocks,
           .threads = kThreads,
           .shared_bytes = kBytes,
           .max_shared_bytes = kBytes,
           .blocks_y = ceil_div(rank, S::kRanks)},
          arguments);
}

}  // namespace jax_cutlass::adapters
