// Multiplies dense matrices of mixed sizes in one launch. The list of them is the kernel's parameter, which a CUDA
// graph keeps for itself: a copy in memory would have to be uploaded, and could change before a replay.

#include <algorithm>
#include <climits>

#include "kernels/common/contract.h"
#include "kernels/tiled/tile.cuh"

namespace jax_cutlass::tiled {
namespace {

constexpr int kMaxParameterBytes = 32764;
constexpr int kResidentBlocks = 2;  // With more, the two variants together spill on Ampere.

constexpr Variant square_variant(int vector) {
  return *std::ranges::find_if(kVariants, [=](Variant v) { return v.tokens == 64 && v.vector == vector; });
}

constexpr Variant kAligned = square_variant(8), kNarrow = square_variant(1);
static_assert(kAligned.vector == 8 && kNarrow.vector == 1 && kAligned.tokens == kNarrow.tokens &&
                  kAligned.channels == kNarrow.channels && kAligned.token_warps == kNarrow.token_warps &&
                  kAligned.channel_warps == kNarrow.channel_warps,
              "one kernel runs both variants, so they must share their tile and their warps");

struct Problem {
  const void *x, *w;
  void* out;
  int m, k, n;
  int first_tile;
};

struct Problems {
  static constexpr int kCapacity = (kMaxParameterBytes - 8) / sizeof(Problem);

  int count;
  bool out_is_float32;
  Problem list[kCapacity];
};

template <class Element, class Shape>
CUTLASS_DEVICE void multiply(const Problem& problem, bool out_is_float32, TileWork<Element, Shape> work) {
  const auto [x, w, data, m, k, n, first_tile] = problem;
  const Tile tile = dense_tile<Shape>(blockIdx.x - first_tile, m, ceil_div(n, Shape::kChannels));
  FloatArray out;
  out.data = data;
  out.is_float32 = out_is_float32;
  if constexpr (Shape::kOrder == Order::kOuter) {
    work.outer_product({.a = {x, nullptr, k, m, m}, .b = {w, nullptr, k, n, n}, .out = out}, tile, {0, k});
  } else {
    ProductParams p{};  // What stays 0 here leaves no code.
    p.k = p.x_pitch = k;
    p.n = n;
    p.x_rows = p.out_rows = m;
    p.x = x;
    p.w = w;
    p.w_pitch = Shape::kOrder == Order::kNK ? k : n;
    p.out = out;
    work.product(p, tile);
  }
}

template <class Element, Order O>
__global__ void __launch_bounds__(Shape<W16A16, O, kNarrow>::kThreads, kResidentBlocks)
    multi_kernel(const __grid_constant__ Problems problems) {
  extern __shared__ __align__(128) char ring[];
  __shared__ typename TileWork<Element, Shape<W16A16, O, kNarrow>>::Terms terms;
  int index = 0;
  for (int end = problems.count; end - index > 1;) {
    const int middle = (index + end) / 2;
    (problems.list[middle].first_tile <= blockIdx.x ? index : end) = middle;
  }
  const Problem problem = problems.list[index];
  const int x_row = O == Order::kOuter ? problem.m : problem.k, w_row = O == Order::kNK ? problem.k : problem.n;
  if ((x_row | w_row) % 8 == 0) {
    multiply<Element, Shape<W16A16, O, kAligned>>(problem, problems.out_is_float32, {terms, ring});
  } else {
    multiply<Element, Shape<W16A16, O, kNarrow>>(problem, problems.out_is_float32, {terms, ring});
  }
}

template <class Element, Order O>
void launch_problems(Stream stream, const Problems& problems, int tiles) {
  constexpr int kSharedBytes = std::max(TileWork<Element, Shape<W16A16, O, kAligned>>::kSharedBytes,
                                        TileWork<Element, Shape<W16A16, O, kNarrow>>::kSharedBytes);
  launch_blocks(stream, multi_kernel<Element, O>, tiles, Shape<W16A16, O, kNarrow>::kThreads, kSharedBytes, problems);
}

void check(const MultiProduct& multi) {
  require(multi.x.size() == multi.w.size() && multi.x.size() == multi.out.size(), "the lists must be equally long");
  require(!(multi.transpose_x && multi.transpose_w), "only one factor may be transposed");
  for (size_t i = 0; i < multi.x.size(); ++i) {
    const Tensor &x = multi.x[i], &w = multi.w[i], &out = multi.out[i];
    const DType element = multi.x[0].dtype;
    const int64_t m = out.rows(), k = multi.transpose_x ? x.rows() : x.columns(), n = out.columns();
    expect(x, {element}, {multi.transpose_x ? k : m, multi.transpose_x ? m : k});
    expect(w, {element}, {multi.transpose_w ? n : k, multi.transpose_w ? k : n});
    expect(out, {multi.out[0].dtype == DType::kFloat32 ? DType::kFloat32 : element}, {m, n});
  }
}

}  // namespace

void launch(Stream stream, const MultiProduct& multi) {
  check(multi);
  Problems problems{};
  int64_t tiles = 0;
  auto flush = [&] {
    if (tiles == 0) return;
    problems.out_is_float32 = multi.out[0].dtype == DType::kFloat32;
    with_element(multi.x[0].dtype, [&]<class Element>(Element) {
      const auto launcher = multi.transpose_x   ? launch_problems<Element, Order::kOuter>
                            : multi.transpose_w ? launch_problems<Element, Order::kNK>
                                                : launch_problems<Element, Order::kKN>;
      launcher(stream, problems, tiles);
    });
    problems.count = tiles = 0;
  };
  for (size_t i = 0; i < multi.x.size(); ++i) {
    const Tensor &x = multi.x[i], &out = multi.out[i];
    if (out.size() == 0) continue;
    const int m = out.rows(), k = multi.transpose_x ? x.rows() : x.columns(), n = out.columns();
    problems.list[problems.count++] = {x.data, multi.w[i].data, out.data, m, k, n, int(tiles)};
    tiles += int64_t{ceil_div(m, kNarrow.tokens)} * ceil_div(n, kNarrow.channels);
    require(tiles <= INT_MAX, "the products have more than 2**31 tiles: split the list");
    if (problems.count == Problems::kCapacity) flush();
  }
  flush();
}

}  // namespace jax_cutlass::tiled
