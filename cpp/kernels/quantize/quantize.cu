// A block holds a 128 x 128 tile in registers, 8 x 8 to a thread, so the input is read once for both orientations.

#include "kernels/quantize/quantize.h"

#include <climits>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/quantize/eights.cuh"

namespace jax_cutlass {
namespace {

constexpr int kThreadsPerSide = kFp8Block / kSide, kThreads = kThreadsPerSide * kThreadsPerSide;
constexpr int kFewRowsThreads = 128, kMostOfFewRows = 1 << 17;  // The second counts elements.

struct Result {
  uint8_t* values;
  float* scales;
};

struct Params {
  const void* a;
  int rows, columns, row_tiles, column_tiles;
  bool concurrent, next_overlaps, releases_at_once;
  Result direct, transposed;
};

// Returns column `j` of eight rows of eight bytes.
CUTLASS_DEVICE uint2 column_of(const uint2 (&rows)[kSide], int j) {
  auto two = [&](int i) {
    return __byte_perm(j < 4 ? rows[i].x : rows[i].y, j < 4 ? rows[i + 1].x : rows[i + 1].y, j & 2 ? 0x7362 : 0x5140);
  };
  auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), j & 1 ? 0x7632 : 0x5410); };
  return {four(0), four(4)};
}

// Returns the largest magnitude among the 128 numbers of this half of the warp.
template <class Source>
CUTLASS_DEVICE uint32_t largest_in_line(const Eight<Source>& own) {
  uint32_t largest = largest_of(own);
  CUTLASS_PRAGMA_UNROLL
  for (int lanes = 1; lanes < kThreadsPerSide; lanes *= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, lanes));
  }
  return largest;
}

// With `kWholeTiles` a tile has one scale, so both orientations have the same bytes. That leaves registers for more
// blocks, which count when the kernel has only a few multiprocessors.
template <class Source, bool kTransposes, bool kWholeTiles>
__global__ void __launch_bounds__(kThreads, kWholeTiles && sizeof(Source) == 2 ? 4 : 2)
    quantize_kernel(const Params p) {
  const int column_tile = blockIdx.x % p.column_tiles, row_tile = blockIdx.x / p.column_tiles % p.row_tiles;
  const int64_t matrix = blockIdx.x / p.column_tiles / p.row_tiles;
  const int across = threadIdx.x % kThreadsPerSide, down = threadIdx.x / kThreadsPerSide;
  const int row = row_tile * kFp8Block + down * kSide, column = column_tile * kFp8Block + across * kSide;
  const int64_t first = (matrix * p.rows + row) * p.columns + column;
  const int own_rows = column < p.columns ? p.rows - row : 0;

  // When this kernel is concurrent with the one ahead, an extra block only waits for that one. So whatever waits for
  // this kernel waits for both.
  if (p.concurrent && blockIdx.x == gridDim.x - 1) return pdl_wait(p.next_overlaps);
  if (!p.concurrent) pdl_wait(p.next_overlaps);

  // 1. Load this thread's 8 x 8 numbers.
  Eight<Source> own[kSide] = {};
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kSide; ++i) {
    const Source* source = static_cast<const Source*>(p.a) + first + int64_t(i) * p.columns;
    if (i < own_rows) own[i] = *reinterpret_cast<const Eight<Source>*>(source);
  }

  // 2. If the tile has one scale, find its largest magnitude.
  __shared__ uint32_t in_warp[kThreads / 32];
  uint32_t in_tile = 0;
  if (kWholeTiles) {
    CUTLASS_PRAGMA_UNROLL
    for (const Eight<Source>& eight : own) in_tile = max(in_tile, largest_of(eight));
    in_tile = __reduce_max_sync(kAllLanes, in_tile);
    if (threadIdx.x % 32 == 0) in_warp[threadIdx.x / 32] = in_tile;
    __syncthreads();
    in_tile = __reduce_max_sync(kAllLanes, in_warp[threadIdx.x % (kThreads / 32)]);
    if (threadIdx.x == 0 && p.direct.scales) p.direct.scales[blockIdx.x] = scale_for(in_tile);
    if (threadIdx.x == 0 && kTransposes) {
      p.transposed.scales[(matrix * p.column_tiles + column_tile) * p.row_tiles + row_tile] = scale_for(in_tile);
    }
  }

  // 3. Quantize the rows.
  uint2 bytes[kSide];
  if (kWholeTiles || p.direct.values) {
    float kept = 0;  // This becomes the scale of row `across`.
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSide; ++i) {
      const float scale = scale_for(kWholeTiles ? in_tile : largest_in_line(own[i]));
      if (across == i) kept = scale;
      bytes[i] = quantize_eight(scale, [&](int j) { return own[i][j]; });
      if (p.direct.values && i < own_rows) {
        *reinterpret_cast<uint2*>(p.direct.values + first + int64_t(i) * p.columns) = bytes[i];
      }
    }
    if (!kWholeTiles && across < kSide && across < p.rows - row) {
      p.direct.scales[(matrix * p.column_tiles + column_tile) * p.rows + row + across] = kept;
    }
  }

  // 4. Quantize the columns, and transpose them through shared memory.
  if constexpr (kTransposes) {
    // Both are indexed by a thread's column, then by `across`, which with the padding avoids bank conflicts.
    __shared__ uint32_t in_column[kSide][kThreadsPerSide];
    __shared__ uint2 turned[kSide][kThreadsPerSide][kThreadsPerSide + 1];
    if (!kWholeTiles) {
      if (down < kSide) in_column[down][across] = 0;
      __syncthreads();
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kSide; ++j) {
        uint32_t largest = 0;
        CUTLASS_PRAGMA_UNROLL
        for (const Eight<Source>& eight : own) largest = max(largest, magnitude(eight[j]));
        atomicMax(&in_column[j][across], largest);
      }
      __syncthreads();
      if (down < kSide && column < p.columns) {
        p.transposed.scales[(matrix * p.row_tiles + row_tile) * p.columns + column + down] =
            scale_for(in_column[down][across]);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < kSide; ++j) {
      turned[j][across][down] = kWholeTiles
                                    ? column_of(bytes, j)
                                    : quantize_eight(scale_for(in_column[j][across]), [&](int i) { return own[i][j]; });
    }
    __syncthreads();
    const int new_row = column_tile * kFp8Block + down * kSide, new_column = row_tile * kFp8Block + across * kSide;
    if (new_row >= p.columns || new_column >= p.rows) return;
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < kSide; ++j) {
      uint8_t* target = p.transposed.values + (matrix * p.columns + new_row + j) * p.rows + new_column;
      *reinterpret_cast<uint2*>(target) = turned[j][down][across];
    }
  }
}

// Quantizes the few rows of a decoding call, for which only latency counts. Half a warp takes 128 numbers. A block is
// so small that it fits beside any product's, and so leaves no gap among them in shared memory.
template <class Source>
__global__ void __launch_bounds__(kFewRowsThreads, 16) few_rows_kernel(const Params p) {
  if (p.releases_at_once) pdl_release();
  const unsigned line = (blockIdx.x * kFewRowsThreads + threadIdx.x) / kThreadsPerSide;
  const int row = line / p.column_tiles, tile = line % p.column_tiles, across = threadIdx.x % kThreadsPerSide;
  const int column = tile * kFp8Block + across * kSide, first = row * p.columns + column;
  const bool exists = row < p.rows && column < p.columns;
  if (!p.concurrent) pdl_wait(p.next_overlaps);
  Eight<Source> own = {};
  if (exists) own = *reinterpret_cast<const Eight<Source>*>(static_cast<const Source*>(p.a) + first);
  const float scale = scale_for(largest_in_line(own));
  if (exists) *reinterpret_cast<uint2*>(p.direct.values + first) = quantize_eight(scale, [&](int j) { return own[j]; });
  if (exists && across == 0) p.direct.scales[tile * p.rows + row] = scale;
  if (p.concurrent) pdl_wait(p.next_overlaps);
}

void launch_few_rows(Stream stream, DType dtype, const Params& params) {
  const int blocks = ceil_div(params.rows * params.column_tiles * kThreadsPerSide, kFewRowsThreads);
  with_element(dtype, [&]<class Source>(Source) {
    leave_room_for_next(stream, reinterpret_cast<const void*>(few_rows_kernel<Source>));
    enqueue(stream, "launching the quantizing kernel", few_rows_kernel<Source>,
            {.blocks = blocks, .threads = kFewRowsThreads, .waits = true}, params);
  });
}

void check(const Quantize& problem) {
  const Tensor& a = problem.a;
  expect(a, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {kAnyLength, kAnyLength, kAnyLength});
  auto check_result = [&](const Tensor& values, const Tensor& scales, int64_t rows, int64_t k) {
    require(bool(values) == bool(scales), "quantized values and their scales go together");
    const Factor result{.format = Format::kFp8, .values = values, .scales = scales, .block_rows = problem.block_rows};
    if (result) result.check(a.dtype, a.matrices(), rows, k);
  };
  check_result(problem.values, problem.scales, a.rows(), a.columns());
  check_result(problem.transposed_values, problem.transposed_scales, a.columns(), a.rows());
}

}  // namespace

void launch(Stream stream, const Quantize& problem) {
  check(problem);
  const Tensor& a = problem.a;
  if (a.size() == 0) return;
  const bool transposes = bool(problem.transposed_values);
  require(a.columns() % kSide == 0 && !(transposes && a.rows() % kSide), "sides to quantize must be multiples of 8");
  const Params params{.a = a.data,
                      .rows = int(a.rows()),
                      .columns = int(a.columns()),
                      .row_tiles = ceil_div(int(a.rows()), kFp8Block),
                      .column_tiles = ceil_div(int(a.columns()), kFp8Block),
                      .concurrent = problem.concurrent,
                      .next_overlaps = stream.next_overlaps,
                      .releases_at_once = problem.releases_at_once && stream.next_overlaps,
                      .direct = {problem.values.as<uint8_t>(), problem.scales.as<float>()},
                      .transposed = {problem.transposed_values.as<uint8_t>(), problem.transposed_scales.as<float>()}};
  const int64_t blocks = a.matrices() * params.row_tiles * params.column_tiles + params.concurrent;
  require(blocks <= INT_MAX, "the array to quantize has more than 2**31 blocks: split it");
  const bool has_few_rows = problem.block_rows == 1 && !transposes && a.matrices() == 1 && a.size() <= kMostOfFewRows;
  if (has_few_rows && stream.next_overlaps && size_of(a.dtype) == 2) return launch_few_rows(stream, a.dtype, params);
  auto run = [&]<class Source>(Source) {
    const auto of_tiles = transposes ? quantize_kernel<Source, true, true> : quantize_kernel<Source, false, true>;
    const auto of_lines = transposes ? quantize_kernel<Source, true, false> : quantize_kernel<Source, false, false>;
    const auto kernel = problem.block_rows > 1 ? of_tiles : of_lines;
    enqueue(stream, "launching the quantizing kernel", kernel, {.blocks = blocks, .threads = kThreads, .waits = true},
            params);
  };
  a.dtype == DType::kFloat32 ? run(0.f) : with_element(a.dtype, run);
}

}  // namespace jax_cutlass
