// Multiplies many rows by their adapters' factors, and takes those factors' gradients. Both stream the wide rows once.

#include "kernels/adapters/adapters.h"
#include "kernels/arch/launch.h"
#include "kernels/common/contract.h"
#include "kernels/mma/ring.cuh"

namespace jax_cutlass::adapters {
namespace {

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

template <class S, bool kRankFirst>
class ProductOperands {
  using Wide = typename S::Wide;
  static constexpr int kLines = kRankFirst ? S::kRanks : S::kWidth;
  using Factor = Staged<kLines, kRankFirst ? S::kWidth : S::kRanks>;

 public:
  static constexpr int kStageBytes = Wide::kBytes + Factor::kBytes;

  CUTLASS_DEVICE ProductOperands(const Params& p, int matrix, int2 rows, int)
      : p_(p), factor_(p.narrow + int64_t{matrix} * p.width * p.rank), height_(rows.y - rows.x) {
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < Wide::kPasses; ++pass) sources_[pass] = p.source(rows.x + Wide::row(pass), rows.y);
  }

  CUTLASS_DEVICE void load(char* stage, int step) const {
    const int first = step * S::kWidth, column = first + Wide::column(), rank = blockIdx.y * S::kRanks;
    Wide::template fill<false, false>(stage, [&](int pass) {
      return Source{p_.wide + int64_t{sources_[pass]} * p_.width + column, sources_[pass] >= 0 && column < p_.width,
                    Wide::row(pass) < height_};
    });
    stage += Wide::kBytes;
    kRankFirst ? copy_window<Factor, kLines>(stage, factor_, p_.rank, p_.width, rank, first)
               : copy_window<Factor, kLines>(stage, factor_, p_.width, p_.rank, first, rank);
  }

  CUTLASS_DEVICE void multiply(char* stage, int rows, Accumulators<S>& accumulators) const {
    if (S::own(0) >= rows) return;
    CUTLASS_PRAGMA_UNROLL
    for (int k = 0; k < S::kWidth; k += 16) {
      add_slice<S>(
          accumulators, [&](int block, auto& to) { read<Wide, Plain, true>(stage, S::own(block), k, to); },
          [&](int rank, auto& to) {
            kRankFirst ? read<Factor, Plain, false>(stage + Wide::kBytes, rank, k, to)
                       : read<Factor, Transposed, true>(stage + Wide::kBytes, k, rank, to);
          });
    }
  }

 private:
  const Params& p_;
  const Bits16* factor_;
  int height_, sources_[Wide::kPasses];
};

// A block takes one tile of rows. The blocks of an id start at `edge / kRows + id`, which leaves each id enough.
template <class S, bool kRankFirst>
__global__ void __launch_bounds__(kThreads, 2) product_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char ring[];
  __shared__ int3 found;
  const int block = gridDim.x - 1 - blockIdx.x;  // The last rows have just been written, and are still in L2.
  if (threadIdx.x == 0) found = {};
  __syncthreads();
#pragma unroll 4
  for (int id = threadIdx.x; id <= p.ids; id += kThreads) {
    const int begin = p.edge(id), end = p.edge(id + 1), tile = block - (begin / S::kRows + id);
    if (in_range(tile, ceil_div(max(end - begin, 0), S::kRows))) found = {begin + tile * S::kRows, end, id};
  }
  __syncthreads();
  const int2 rows = {found.x, min(found.y, found.x + S::kRows)};
  const int matrix = found.z < p.ids ? found.z % p.choices * p.experts + found.z / p.choices : p.matrices;
  if (rows.x >= rows.y) return;

  Accumulators<S> accumulators = {};
  if (matrix < p.matrices) {
    Ring<S, ProductOperands<S, kRankFirst>>(ring, 0, ceil_div(p.width, S::kWidth), p, matrix, rows)
        .start()
        .multiply_stages(rows.y - rows.x, accumulators);
  }
  const int lane = threadIdx.x % 32;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < S::kTokenBlocks * S::kChannelBlocks * 2; ++i) {
    const int eight = i % S::kTokenBlocks, sixteen = i / S::kTokenBlocks / 2, half = i / S::kTokenBlocks % 2;
    const int row = rows.x + S::own(sixteen) + 8 * half + lane / 4;
    const int rank = blockIdx.y * S::kRanks + 8 * eight + lane % 4 * 2;
    if (row >= rows.y || rank >= p.rank) continue;
    const float* pair = accumulators[eight][sixteen] + 2 * half;
    static_cast<uint32_t*>(p.out.data)[(int64_t{row} * p.rank + rank) / 2] = pack<BFloat16>(pair[0], pair[1]);
  }
}

template <class S>
class GradientOperands {
  using Wide = typename S::Wide;
  using Narrow = Staged<S::kRows, S::kRanks>;

 public:
  static constexpr int kStageBytes = Wide::kBytes + Narrow::kBytes;

  CUTLASS_DEVICE GradientOperands(const Params& p, int first_column, int2 rows, int)
      : p_(p), column_(first_column + Wide::column()), rows_(rows) {
    fetch_sources(0);
  }

  CUTLASS_DEVICE void load(char* stage, int step) {
    Wide::template fill<false, false>(stage, [&](int pass) {
      const int row = __shfl_sync(kAllLanes, sources_[pass * Wide::kRowsPerPass / 32], Wide::row(pass) % 32);
      return Source{p_.wide + int64_t{row} * p_.width + column_, row >= 0 && column_ < p_.width};
    });
    copy_window<Narrow, S::kRows>(stage + Wide::kBytes, p_.narrow, rows_.y, p_.rank, rows_.x + step * S::kRows,
                                  blockIdx.y * S::kRanks);
    fetch_sources(step + 1);
  }

  CUTLASS_DEVICE void multiply(char* stage, int, Accumulators<S>& accumulators) const {
    CUTLASS_PRAGMA_UNROLL
    for (int row = 0; row < S::kRows; row += 16) {
      add_slice<S>(
          accumulators, [&](int block, auto& to) { read<Wide, Transposed, false>(stage, row, S::own(block), to); },
          [&](int rank, auto& to) { read<Narrow, Transposed, true>(stage + Wide::kBytes, row, rank, to); });
    }
  }

 private:
  // Indices are fetched a step ahead, so that nobody waits for them.
  CUTLASS_DEVICE void fetch_sources(int step) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < S::kRows / 32; ++i) {
      sources_[i] = p_.source(rows_.x + step * S::kRows + 32 * i + threadIdx.x % 32, rows_.y);
    }
  }

  const Params& p_;
  int column_;
  int2 rows_;
  int sources_[S::kRows / 32];
};

struct GradientParams {
  Params factors[2];
  int a_blocks;
};

// A block sums one strip of a matrix's columns. The two factors' blocks are mixed evenly, since gathered rows wait for
// L2 and the others for memory. Gathered rows are each read many times, so there the blocks that run together take the
// same strip, which then stays in L2.
template <class S>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const __grid_constant__ GradientParams both) {
  extern __shared__ __align__(128) char ring[];
  const uint64_t share_before = uint64_t{blockIdx.x} * both.a_blocks;
  const int firsts = share_before / gridDim.x;
  const bool is_second = share_before + both.a_blocks < uint64_t{gridDim.x} * (firsts + 1);
  const Params& p = both.factors[is_second];
  const int own = is_second ? blockIdx.x - firsts : firsts;
  const int strips = ceil_div(p.width, S::kWidth), parts = p.splits * p.matrices;
  const int strip = p.gather ? own / parts : own % strips;
  const int part = p.gather ? own % parts : own / strips, matrix = part % p.matrices;
  const int id = matrix % p.experts * p.choices + matrix / p.experts;
  const int begin = p.edge(id), end = max(p.edge(id + 1), begin), share = ceil_div(end - begin, p.splits);
  const int first = min(begin + part / p.matrices * share, end), first_column = strip * S::kWidth;
  const int2 rows = {first, min(first + share, end)};

  Accumulators<S> accumulators = {};
  Ring<S, GradientOperands<S>>(ring, 0, ceil_div(rows.y - rows.x, S::kRows), p, first_column, rows)
      .start()
      .multiply_stages(0, accumulators);

  // The sums pass through shared memory, so that either layout is written in whole sectors.
  constexpr int kPitch = accumulator_pitch(S::kWidth);
  static_assert(S::kRanks * kPitch * sizeof(float) <= S::kStages * GradientOperands<S>::kStageBytes);
  float* sums = reinterpret_cast<float*>(ring);
  const int lane = threadIdx.x % 32;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < S::kTokenBlocks * S::kChannelBlocks * 4; ++i) {
    const int eight = i / 4 % S::kTokenBlocks, block = i / 4 / S::kTokenBlocks;
    sums[(8 * eight + lane % 4 * 2 + i % 2) * kPitch + S::own(block) + i / 2 % 2 * 8 + lane / 4] =
        accumulators[eight][block][i % 4];
  }
  __syncthreads();
  const int stride = p.rank_first ? 1 : kPitch;
  CUTLASS_PRAGMA_NO_UNROLL
  for (unsigned i = 4 * threadIdx.x; i < S::kRanks * S::kWidth; i += 4 * kThreads) {
    const int r = p.rank_first ? i / S::kWidth : i % S::kRanks, c = p.rank_first ? i % S::kWidth : i / S::kRanks;
    const int64_t rank = blockIdx.y * S::kRanks + r, column = first_column + c;
    if (rank >= p.rank || column >= p.width) continue;
    const float* own = sums + r * kPitch + c;
    p.out.store4<BFloat16>(
        int64_t{part} * p.rank * p.width + (p.rank_first ? rank * p.width + column : column * p.rank + rank),
        {own[0], own[stride], own[2 * stride], own[3 * stride]});
  }
}

// `factor` is the product's factor, or `splits` stacks of its gradient.
Params params_of(const Sorting& sorting, const Tensor& wide, const Tensor& gather, const Tensor& factor,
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

}  // namespace

void launch(Stream stream, const NarrowProduct& problem) {
  Params params = params_of(problem.sorting, problem.wide, problem.gather, problem.factor, problem.rank_first, 1);
  expect(problem.factor, {DType::kBFloat16}, {kAnyLength, kAnyLength, kAnyLength});
  expect(problem.out, {DType::kBFloat16}, {params.work_rows, params.rank});
  if (problem.out.size() == 0) return;
  params.narrow = problem.factor.as<Bits16>();
  params.out = problem.out;
  const auto run_tiles = [&]<class S>(S) {
    run<S, ProductOperands<S, true>>(stream, params.rank_first ? product_kernel<S, true> : product_kernel<S, false>,
                                     params, params.work_rows / S::kRows + params.ids + 1, params.rank);
  };
  // Many blocks with short rings are the faster, unless they are too few to keep the memory busy.
  const bool are_few = params.work_rows / 128 + params.ids <= 2 * device_facts(stream.device).multiprocessors;
  with_ranks(params.rank, [&]<int kRanks>() {
    are_few ? run_tiles(Shape < kRanks, 64, 128, kRanks<64 ? 4 : 3, 64>{})
            : run_tiles(Shape<kRanks, 128, 64, 2, 128>{});
  });
}

void launch(Stream stream, const FactorGradients& problem) {
  constexpr int kStrip = 128;
  GradientParams params{};
  int64_t blocks = 0;
  for (const bool is_b : {false, true}) {
    const FactorGradients::Part& part = is_b ? problem.b : problem.a;
    if (part.out.size() == 0) continue;
    Params& own = params.factors[is_b] =
        params_of(problem.sorting, part.wide, part.gather, part.out, is_b, problem.splits);
    expect(part.narrow, {DType::kBFloat16}, {own.work_rows, own.rank});
    expect(part.out, {DType::kBFloat16, DType::kFloat32}, {kAnyLength, kAnyLength, kAnyLength});
    own.narrow = part.narrow.as<Bits16>();
    own.out = part.out;
    blocks += part.out.matrices() * ceil_div(own.width, kStrip);
    require(blocks <= INT_MAX, "the adapters have more than 2**31 strips: split them");
    if (!is_b) params.a_blocks = blocks;
  }
  if (blocks == 0) return;
  const int rank = std::max(params.factors[0].rank, params.factors[1].rank);
  with_ranks(rank, [&]<int kRanks>() {
    using S = Shape<kRanks, 32, kStrip, 3, kStrip>;
    run<S, GradientOperands<S>>(stream, gradient_kernel<S>, params, blocks, rank);
  });
}

}  // namespace jax_cutlass::adapters
