// A warp decodes a few units of one strip, and turns the fragments into rows through shared memory.

#include "kernels/arch/launch.h"
#include "kernels/quantize/dequantize.h"

#include <climits>

#include "kernels/common/contract.h"
#include "kernels/formats/channel_scales.cuh"
#include "kernels/formats/float12.cuh"
#include "kernels/formats/fp4.cuh"
#include "kernels/formats/int4.cuh"
#include "kernels/formats/recipes.h"

namespace jax_cutlass {
namespace {

constexpr int kWarps = 4, kUnits = 4;
constexpr int kRowVectors = kUnits * kUnitDepth / 8;

struct Params {
  NibbleScales format;
  ChannelScales channel_scales;
  const uint2* values;
  const char *scales, *zero_points;
  int64_t scale_pitch;
  int strips, units, runs, n, k;
  unsigned all_runs;
  uint16_t* out;
  OverflowLists overflow;
};

template <class Element, class R>
__global__ void __launch_bounds__(32 * kWarps) dequantize_kernel(const __grid_constant__ Params p) {
  __shared__ uint4 tiles[kWarps][kUnitChannels][kRowVectors + 1];  // The padding avoids bank conflicts.
  auto& tile = tiles[threadIdx.x / 32];
  const unsigned run = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (run >= p.all_runs) return;
  const unsigned strip = run / p.runs;  // This counts through all the matrices.
  const int matrix = strip / p.strips, first_channel = strip % p.strips * kUnitChannels,
            first_unit = run % p.runs * kUnits;

  float of_channels[2] = {1, 1};
  if (p.channel_scales) {
    for (int half : {0, 1}) of_channels[half] = p.channel_scales.load(matrix, first_channel + 8 * half + lane / 4);
  }
  CUTLASS_PRAGMA_UNROLL
  for (int own = 0; own < kUnits; ++own) {
    const int unit = min(first_unit + own, p.units - 1);
    UnitWords<R::kPlanes> words;
    CUTLASS_PRAGMA_UNROLL
    for (int plane = 0; plane < R::kPlanes; ++plane) {
      words[plane] = __ldg(p.values + ((int64_t{strip} * p.units + unit) * R::kPlanes + plane) * 32 + lane);
    }
    const int64_t pair = strip * p.scale_pitch + p.format.group_of(unit) * kUnitChannels + NibbleScales::own_pair();
    const char* scales = p.scales + pair * p.format.bytes;
    uint32_t registers[8];
    if constexpr (BlockCodec<typename R::Codec>) {
      const auto overflow = [&] { return p.overflow.of(false, matrix); };
      typename R::Codec::Block(scales).decode(words, unit % R::Codec::kBlockUnits, overflow, registers);
    } else {
      const typename R::Codec::template Group<Element> group(p.format, scales, p.zero_points + pair);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float2 values = unpack<Element>(as_word(group.centred(i < 4 ? words[0].x : words[0].y, i)));
        const float scale = (i % 2 ? group.scales.y : group.scales.x) * of_channels[i % 2];
        registers[i] = pack<Element>(values.x * scale, values.y * scale);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      reinterpret_cast<uint32_t*>(&tile[i % 2 * 8 + lane / 4][4 * own + i / 2])[lane % 4] = registers[i];
    }
  }
  __syncwarp();
  const int column = first_unit * kUnitDepth + lane % kRowVectors * 8;
  CUTLASS_PRAGMA_UNROLL
  for (int first = 0; first < kUnitChannels; first += 32 / kRowVectors) {
    const int line = first + lane / kRowVectors, channel = first_channel + line;
    if (channel >= p.n || column >= p.k) continue;
    *reinterpret_cast<uint4*>(p.out + (int64_t{matrix} * p.n + channel) * p.k + column) =
        tile[line][lane % kRowVectors];
  }
}

}  // namespace

void launch(Stream stream, const Dequantize& problem) {
  const Factor& w = problem.w;
  const Tensor& out = problem.out;
  // The result is what a recipe for 16-bit tokens would multiply.
  const Factor x{.format = Format::kFloat};
  const bool is_packed = with_recipe(x, w, []<class R>(R) { return R::kScaling == Scaling::kGroups; });
  require(is_packed && out.columns() % 8 == 0, "only packed weights are widened, to rows of whole 16 bytes");
  w.check(out.dtype, out.matrices(), out.rows(), out.columns());
  if (out.size() == 0) return;

  const NibbleScales format(w);
  const int strips = w.values.rows(), units = 4 * w.values.columns() / (w.planes() * kUnitBytes),
            runs = ceil_div(units, kUnits);
  const int64_t all_runs = out.matrices() * strips * runs;
  require(all_runs <= INT_MAX, "the weights to widen are too large: split them");
  const Params params{.format = format,
                      .channel_scales = ChannelScales(w),
                      .values = w.values.as<uint2>(),
                      .scales = w.scales.as<char>(),
                      .zero_points = (w.zero_points ? w.zero_points : w.scales).as<char>(),
                      .scale_pitch = format.count(w.scales),
                      .strips = strips,
                      .units = units,
                      .runs = runs,
                      .n = int(out.rows()),
                      .k = int(out.columns()),
                      .all_runs = unsigned(all_runs),
                      .out = out.as<uint16_t>(),
                      .overflow = OverflowLists(w, w)};
  with_recipe(x, w, [&]<class R>(R) {
    with_element<R::kIsBFloat16>(out.dtype, [&]<class Element>(Element) {
      if constexpr (R::kRecipe == kW4A16 || R::kRecipe == kW12A16) {
        enqueue(stream, "launching the dequantizing kernel", dequantize_kernel<Element, R>,
                {ceil_div<int>(all_runs, kWarps), 32 * kWarps}, params);
      }
    });
  });
}

}  // namespace jax_cutlass
