// Multiplies many rows by their adapters' factors.

#include "kernels/adapters/narrow.cuh"

namespace jax_cutlass::adapters {
namespace {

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
            : run_tiles(Shape < kRanks, 128, 64, kRanks<64 ? 2 : 4, 128>{});
  });
}

}  // namespace jax_cutlass::adapters
