// A thread holds a unit of two adjacent channels in registers, so its loads coalesce and its stores fill sectors.
//
// A scale that spans tiles takes two visits. Even blocks measure a tile, and add that to the extents in memory. Odd
// ones encode a tile that was measured a little earlier, and is still in L2. They wait only for blocks of lower
// numbers, which a card starts first.

#include <numeric>

#include "kernels/arch/launch.h"
#include "kernels/common/contract.h"
#include "kernels/quantize/encoders.cuh"

namespace jax_cutlass {
namespace convert {
namespace {

struct Params {
  Weights w;
  bool finds_scales, finds_global_scale;
  int sharers;        // So many adjacent warps are in one group.
  uint32_t* extents;  // After each matrix's groups comes a row that counts the measured tiles of each span.
  int extent_groups, span_tiles, lag;
};

struct alignas(16) Extents {
  Extent of[2];
};

// Returns the extents of this thread's two channels, over the warps that are in its group. A matrix's scale leaves out
// what is not finite, which times 0 is NaN.
template <class Codec, class Source>
CUTLASS_DEVICE Extents measure(const Params& p, const TwoChannels<Source>& w) {
  __shared__ Extents of_warps[kWarps][32];
  Extents extents = {w.extent(0), w.extent(1)};
  if (std::is_same_v<Codec, Nvfp4> && !extents.of[0].with(extents.of[1]).is_finite()) {
    float largest = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kUnitDepth; ++i)
      largest = fmaxf(largest, fmaf(w.at(i % 2, i / 2), 0, fabsf(w.at(i % 2, i / 2))));
    extents = {magnitude(largest)};
  }
  if (p.sharers == 1) return extents;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  of_warps[warp][lane] = extents;
  __syncthreads();
  CUTLASS_PRAGMA_UNROLL
  for (int other = 1; other < kWarps; ++other) {
    const Extents theirs = of_warps[warp ^ (other & (p.sharers - 1))][lane];
    for (int c : {0, 1}) extents.of[c] = extents.of[c].with(theirs.of[c]);
  }
  return extents;
}

CUTLASS_DEVICE void count_one(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

CUTLASS_DEVICE void wait_for(const uint32_t* counter, uint32_t count) {
  for (uint32_t seen;; __nanosleep(100)) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen == count) return;
  }
}

// A channel's unit is one sector. Two adjacent lanes trade halves, so that each store writes whole ones.
CUTLASS_DEVICE void store_bytes(const Weights& p, const Place& at, int channel, const Codes (&codes)[2]) {
  const int half = threadIdx.x % 2, vector = 2 * at.unit + half, vectors = ceil_div(p.k, 16);
  CUTLASS_PRAGMA_UNROLL
  for (int c = 0; c < 2; ++c) {
    uint32_t words[2][4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, half ? codes[c][i] : codes[c][4 + i], 1);
      words[0][i] = half ? other : codes[c][i], words[1][i] = half ? codes[c][4 + i] : other;
    }
    for (int lane : {0, 1}) {
      const int row = channel + 2 * (lane - half) + c;
      uint4* to = static_cast<uint4*>(p.values) + (int64_t{at.matrix} * p.n + row) * vectors + vector;
      if (row < p.n && vector < vectors) __stcs(to, {words[lane][0], words[lane][1], words[lane][2], words[lane][3]});
    }
  }
}

// The two channels that share words are four lanes apart. Each of those lanes stores the words of one such pair.
template <class Codec>
CUTLASS_DEVICE void store_nibbles(const Weights& p, const Place& at, int channel, bool is_stored,
                                  const Codes (&codes)[2]) {
  const bool is_upper = channel & 8;
  Codes words;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, is_upper ? codes[0][i] : codes[1][i], 4);
    words[i] = is_upper ? other + 16 * codes[1][i] : codes[0][i] + 16 * other;
    if (!std::is_same_v<Codec, Int4>) words[i] = stored_e2m1(words[i]);
  }
  uint4* to = reinterpret_cast<uint4*>(p.words_of(at, channel)) + 2 * (channel % 8 + is_upper);
  if (is_stored) to[0] = {words[0], words[1], words[2], words[3]}, to[1] = {words[4], words[5], words[6], words[7]};
}

// Two visits need more blocks at once to hide their latency, which only bfloat16 leaves the registers for.
template <class Codec, class Source>
constexpr int kResidentBlocks = std::is_same_v<Source, BFloat16> && !std::is_same_v<Codec, Mxfp4> ? 6 : 4;

template <class Codec, class Source>
__global__ void __launch_bounds__(32 * kWarps, kResidentBlocks<Codec, Source>)
    encode_kernel(const __grid_constant__ Params p) {
  constexpr bool kSpansMatrix = std::is_same_v<Codec, Nvfp4>, kIsFp8 = std::is_same_v<Codec, Unpacked>;
  const bool has_two_visits = !std::is_same_v<Codec, Mxfp4> && p.extents;
  const bool only_measures = has_two_visits && blockIdx.x % 2 == 0;
  const int tile = !has_two_visits ? blockIdx.x : blockIdx.x / 2 - (only_measures ? 0 : p.lag);
  if (!in_range(tile, p.w.tiles)) return;
  const Place at = p.w.place_of(tile);
  const int channel = at.panel * kChannels + threadIdx.x % 32 * 2;
  const TwoChannels<Source> w(p.w, at, channel);

  // 1. Find the extents that the scales come from.
  Extents extents = {};
  if (has_two_visits ? only_measures : std::is_same_v<Codec, Int4> && p.finds_scales) extents = measure<Codec>(p, w);
  if (has_two_visits) {
    const int pitch = 2 * kChannels * p.w.panels;
    const int group = p.extent_groups > 1 ? min(p.w.format.group_of(at.unit), p.extent_groups - 1) : 0;
    uint32_t* of_matrix = p.extents + int64_t{at.matrix} * (p.extent_groups + 1) * pitch;
    uint32_t* own = of_matrix + (kSpansMatrix ? 0 : int64_t{group} * pitch + 2 * channel);
    uint32_t* counter = of_matrix + int64_t{p.extent_groups} * pitch + (kSpansMatrix ? 0 : at.panel);
    if (only_measures) {
      if constexpr (kSpansMatrix) {
        const uint32_t largest = __reduce_max_sync(kAllLanes, extents.of[0].with(extents.of[1]).largest());
        if (threadIdx.x == 0) atomicMax(own, largest);
      } else if (at.unit % p.sharers == 0) {
        for (int c : {0, 1}) {
          atomicMax(own + 2 * c, kIsFp8 ? extents.of[c].largest() : extents.of[c].above);
          if (!kIsFp8) atomicMax(own + 2 * c + 1, extents.of[c].below);
        }
      }
      __syncthreads();
      if (threadIdx.x == 0) count_one(counter);
      return;
    }
    wait_for(counter, p.span_tiles);
    extents = *reinterpret_cast<const Extents*>(own);
    if (kSpansMatrix) extents.of[1] = extents.of[0];
  }

  // 2. Encode. The padding of 4-bit weights is stored too.
  Codes codes[2] = {};
  const int channels = kIsFp8 ? p.w.n : p.w.strips * kUnitChannels;
  const bool is_stored = at.unit < p.w.units && channel < channels;
  CUTLASS_PRAGMA_UNROLL
  for (int c = 0; c < 2; ++c) {
    if (!is_stored || (kIsFp8 && channel + c >= channels)) continue;
    const Channel<Source> own{w, at, channel + c, c, p.finds_scales, p.finds_global_scale};
    Encoder<Codec>::encode(p.w, own, extents.of[c], codes[c]);
  }
  kIsFp8 ? store_bytes(p.w, at, channel, codes) : store_nibbles<Codec>(p.w, at, channel, is_stored, codes);
}

}  // namespace
}  // namespace convert

void Conversion::check() const {
  const bool is_fp8 = quantized.format == Format::kFp8;
  require(is_fp8 ? bool(quantized.scales) : quantized.format == Format::kInt4 || quantized.format == Format::kFp4,
          "only 4-bit weights, and FP8 ones with scales, are converted");
  require(n > 0 && k > 0 && !(order && k_last), "weights to convert must not be empty, and an order needs k first");
  expect(floats, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
         {kAnyLength, k_last ? n : k, ceil_div(k_last ? k : n, 8) * 8});
  expect(order, {DType::kInt32}, {floats.matrices(), k});
  quantized.check(floats.dtype, floats.matrices(), n, is_fp8 ? ceil_div(k, 16) * 16 : k);
}

void launch(Stream stream, const Encode& problem) {
  using namespace convert;
  problem.check();
  const Factor& w = problem.quantized;
  Params p{.w = Weights(problem),
           .finds_scales = problem.finds_scales,
           .finds_global_scale = problem.finds_global_scale,
           .sharers = kWarps,
           .extents = problem.extents.as<uint32_t>(),
           .extent_groups = 1};
  if (p.w.tiles == 0) return;
  bool spans_tiles = p.finds_global_scale || (p.finds_scales && w.format == Format::kFp8);
  if (w.format == Format::kInt4 && p.finds_scales) {
    p.sharers = std::gcd(p.w.format.units_per_group, kWarps), p.extent_groups = p.w.groups;
    spans_tiles = p.sharers < std::min<int>(p.w.format.units_per_group, p.w.units);
  }
  require(!p.finds_global_scale ||
              (p.finds_scales && w.format == Format::kFp4 && w.channel_scales.size() == problem.floats.matrices()),
          "only NVFP4 has a global scale to find, one for each matrix");
  require(w.format != Format::kFp8 || (p.finds_scales && w.group_size),
          "FP8 is encoded only with new scales for its channels");
  require(spans_tiles == bool(problem.extents), "exactly the scales that span tiles need extents");
  expect(problem.extents, {DType::kInt32},
         {problem.floats.matrices(), p.extent_groups + 1, 2 * kChannels * p.w.panels});

  int64_t blocks = p.w.tiles;
  // The tiles that share a scale must be adjacent.
  if (!spans_tiles || p.finds_global_scale) p.w.across = p.w.panels;
  if (spans_tiles) {
    enqueue_clear(stream, p.extents, problem.extents.bytes());
    p.span_tiles = p.w.depth_tiles * (p.finds_global_scale ? p.w.panels : 1);
    // With a shorter lag blocks wait, and with a longer one tiles leave L2.
    const int multiprocessors = device_facts(stream.device).multiprocessors;
    p.lag = std::min(std::max(p.span_tiles + 2 * multiprocessors, 5 * multiprocessors), p.w.tiles);
    blocks = 2 * (blocks + p.lag);
  }
  const auto run = [&]<class Source>(Source) {
    const auto with = [&]<class Codec>(std::type_identity<Codec>) {
      enqueue(stream, "launching the encoding kernel", encode_kernel<Codec, Source>, {blocks, 32 * kWarps}, p);
    };
    w.format == Format::kFp8 ? with(std::type_identity<Unpacked>{}) : with_codec(w, with);
  };
  p.w.dtype == DType::kFloat32 ? run(0.f) : with_element(p.w.dtype, run);
}

}  // namespace jax_cutlass
