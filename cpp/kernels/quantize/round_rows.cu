// Some warps round a row, and a thread takes 32 numbers at a time. `rounded_rows` in jax_cutlass/_formats/w4a8.py must
// give the same numbers.

#include <algorithm>

#include "kernels/arch/launch.h"
#include "kernels/arch/pdl.cuh"
#include "kernels/common/contract.h"
#include "kernels/quantize/eights.cuh"
#include "kernels/quantize/quantize.h"

namespace jax_cutlass {
namespace {

constexpr int kMostWarps = 16, kFewestWarps = 4, kEightsPerUnit = kUnitDepth / kSide;

struct Params {
  const void* a;
  const int *gather, *scatter;
  uint4* values;
  float* scales;
  int rows, a_rows, out_rows, copies;  // Each of the `rows` that are rounded is written so many times.
  int eights, units, row_warps;
  bool concurrent, next_overlaps, releases_at_once;

  // Calls `write` with each row of the results that `row` goes to.
  template <class Write>
  CUTLASS_DEVICE void for_each_target(int row, Write write) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int copy = 0; copy < copies; ++copy) {
      const int target = scatter ? scatter[int64_t{row} * copies + copy] : row;
      if (in_range(target, out_rows)) write(int64_t{target});
    }
  }
};

template <class Source>
struct Unit {
  using Element = std::conditional_t<std::is_same_v<Source, Float16>, Float16, BFloat16>;
  // This is the largest number of four significant bits that the type holds.
  static constexpr float kLimit = std::is_same_v<Source, Float16> ? 0x1.ep15f : 0x1.ep127f;

  Eight<Source> eights[kEightsPerUnit];

  CUTLASS_DEVICE Unit(const Params& p, int source, int unit) {
    const auto* own = static_cast<const Eight<Source>*>(p.a) + int64_t{source} * p.eights + unit * kEightsPerUnit;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kEightsPerUnit; ++i)
      eights[i] = source >= 0 && unit * kEightsPerUnit + i < p.eights ? own[i] : Eight<Source>{};
  }

  CUTLASS_DEVICE uint32_t largest() const {
    return max(max(largest_of(eights[0]), largest_of(eights[1])), max(largest_of(eights[2]), largest_of(eights[3])));
  }

  // Both lanes of each pair must call this.
  CUTLASS_DEVICE void store(const Params& p, int row, int unit, float scale, float inverse) const {
    uint32_t pairs[kEightsPerUnit][4];  // Each has two adjacent numbers in FP8.
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kUnitDepth; i += 2) {
      const auto scaled = [&](int k) { return fmaxf(fminf(eights[k / kSide][k % kSide], kLimit), -kLimit) * inverse; };
      pairs[i / kSide][i % kSide / 2] = to_fp8(scaled(i), scaled(i + 1));
    }
    if (!p.scales) return store_widened(p, row, unit, scale, pairs);

    // Two lanes trade halves of their units, so that each store fills whole sectors.
    const bool is_odd = unit % 2;
    uint32_t words[2][4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = pairs[0][i] | pairs[2][i] << 16, second = pairs[1][i] | pairs[3][i] << 16;
      const uint32_t low = __byte_perm(first, second, 0x5140), high = __byte_perm(first, second, 0x7362);
      const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
      words[0][i] = is_odd ? traded : low, words[1][i] = is_odd ? high : traded;
    }
    p.for_each_target(row, [&](int64_t target) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (const int written = unit - is_odd + i; written < p.units)
          p.values[2 * (target * p.units + written) + is_odd] = {words[i][0], words[i][1], words[i][2], words[i][3]};
      }
    });
  }

  static CUTLASS_DEVICE void store_widened(const Params& p, int row, int unit, float scale,
                                           const uint32_t (&pairs)[kEightsPerUnit][4]) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kEightsPerUnit; ++i) {
      const auto word = [&](int j) {
        const float2 two = unpack<Float16>(widen_fp8<Float16>(pairs[i][j], 0));
        return pack<Element>(two.x * scale, two.y * scale);
      };
      const int eight = unit * kEightsPerUnit + i;
      if (eight < p.eights) p.values[int64_t{row} * p.eights + eight] = {word(0), word(1), word(2), word(3)};
    }
  }
};

template <class Source>
__global__ void __launch_bounds__(32 * kMostWarps) round_rows_kernel(const Params p) {
  // 1. As in quantize.cu, an extra block waits for a concurrent kernel.
  if (p.releases_at_once) pdl_release();
  if (p.concurrent && blockIdx.x == gridDim.x - 1) return pdl_wait(p.next_overlaps);
  if (!p.concurrent) pdl_wait(p.next_overlaps);

  // 2. Find the row's largest number. A thread keeps its first unit, and reads any others twice.
  const int threads = 32 * p.row_warps, in_block = threadIdx.x / threads, own = threadIdx.x % threads;
  const int row = blockIdx.x * (blockDim.x / threads) + in_block;
  int source = row >= p.rows ? -1 : p.gather ? p.gather[row] : row;
  source = in_range(source, p.a_rows) ? source : -1;
  const Unit<Source> first(p, source, own);
  uint32_t largest = first.largest();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int unit = own + threads; unit < p.units; unit += threads)
    largest = max(largest, Unit<Source>(p, source, unit).largest());
  largest = __reduce_max_sync(kAllLanes, largest);
  if (p.row_warps > 1) {
    __shared__ uint32_t in_warp[kMostWarps];
    if (own % 32 == 0) in_warp[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kAllLanes, in_warp[in_block * p.row_warps + min(own % 32, p.row_warps - 1)]);
  }
  if (source < 0) return;

  // 3. The scale is the least power of two that brings the row within 448, which is 1.75 * 2^8.
  const uint32_t exponent = max((min(largest, __float_as_uint(Unit<Source>::kLimit)) + 0x1fffff) >> 23, 18u) - 8;
  const float scale = __uint_as_float(largest < 0x7f800000 ? exponent << 23 : 0x7fc00000);
  const float inverse = __uint_as_float((254 - exponent) << 23);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int unit = own; unit - own < p.units; unit += threads)
    (unit == own ? first : Unit<Source>(p, source, unit)).store(p, row, unit, scale, inverse);
  if (own == 0 && p.scales) p.for_each_target(row, [&](int64_t target) { p.scales[target] = scale; });
}

}  // namespace

void launch(Stream stream, const RoundRows& problem) {
  const auto& [a, values, scales, gather, scatter, concurrent, releases_at_once] = problem;
  expect(a, {DType::kBFloat16, DType::kFloat16, DType::kFloat32}, {kAnyLength, kAnyLength});
  const int64_t units = ceil_div<int64_t>(a.columns(), kUnitDepth), rows = gather ? gather.size() : a.rows();
  const DType element = a.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  expect(values, {scales ? DType::kFloat8E4M3 : element},
         {scatter ? kAnyLength : rows, scales ? units * kUnitDepth : a.columns()});
  expect(scales, {DType::kFloat32}, {1, values.rows()});
  expect(gather, {DType::kInt32}, {rows});
  expect(scatter, {DType::kInt32}, {rows, kAnyLength});
  require(!scatter || (scales && !gather), "only FP8 rows are scattered, and they are not gathered too");
  require(a.columns() % kSide == 0, "rows to round must be multiples of 8 long");
  if (rows == 0) return;
  const Params params{.a = a.data,
                      .gather = gather.as<int>(),
                      .scatter = scatter.as<int>(),
                      .values = values.as<uint4>(),
                      .scales = scales.as<float>(),
                      .rows = int(rows),
                      .a_rows = int(a.rows()),
                      .out_rows = int(values.rows()),
                      .copies = scatter ? int(scatter.columns()) : 1,
                      .eights = int(a.columns() / kSide),
                      .units = int(units),
                      .row_warps = std::clamp(ceil_div(int(units), 32), 1, kMostWarps),
                      .concurrent = concurrent,
                      .next_overlaps = stream.next_overlaps,
                      .releases_at_once = releases_at_once && stream.next_overlaps};
  const int block_rows = std::max(kFewestWarps / params.row_warps, 1);
  auto run = [&]<class Source>(Source) {
    if (stream.next_overlaps) leave_room_for_next(stream, reinterpret_cast<const void*>(round_rows_kernel<Source>));
    enqueue(stream, "launching the rounding kernel", round_rows_kernel<Source>,
            {.blocks = ceil_div(params.rows, block_rows) + concurrent,
             .threads = 32 * params.row_warps * block_rows,
             .waits = true},
            params);
  };
  a.dtype == DType::kFloat32 ? run(0.f) : with_element(a.dtype, run);
}

}  // namespace jax_cutlass
