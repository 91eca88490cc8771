// Takes the gradients of an adapter's two factors.

#include "kernels/adapters/narrow.cuh"

namespace jax_cutlass::adapters {
namespace {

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

}  // namespace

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
