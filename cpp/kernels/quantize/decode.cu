// A warp decodes its part of a tile into shared memory, in the order of the result, and stores that by rows.

#include "kernels/arch/launch.h"
#include "kernels/formats/channel_scales.cuh"
#include "kernels/formats/fp4.cuh"
#include "kernels/formats/int4.cuh"
#include "kernels/quantize/convert.cuh"

namespace jax_cutlass {
namespace convert {
namespace {

constexpr int kPadding = 4;  // With so many floats after each row, no access has a bank conflict with k first.

// Calls `put(channel, place, value)` for this lane's share of the warp's weights. Padding may give any value.
template <class Codec, class Put>
CUTLASS_DEVICE void decode(const Weights& p, const Place& at, Put put) {
  const int lane = threadIdx.x % 32;
  CUTLASS_PRAGMA_UNROLL
  for (int first = 0; first < kChannels; first += kUnitChannels) {
    const int channel = min(at.panel * kChannels + first, p.n - 1) / kUnitChannels * kUnitChannels;
    const uint2 words = __ldg(p.words_of(at, channel) + lane);
    const int64_t pair = p.first_scale(at, channel) + NibbleScales::own_pair();
    const char* scales = static_cast<const char*>(p.scales) + pair * p.format.bytes;
    const void* zero_points = p.zero_points ? static_cast<const void*>(p.zero_points + pair) : scales;
    const typename Codec::template Group<BFloat16> group(p.format, scales, zero_points);
    float of_channels[2] = {group.scales.x, group.scales.y};
    if constexpr (std::is_same_v<Codec, Nvfp4>) {
      for (int half : {0, 1}) of_channels[half] = kNvfp4Shortfall * p.global_scale(at, channel + 8 * half + lane / 4);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float2 values = unpack<BFloat16>(as_word(group.centred(i < 4 ? words.x : words.y, i)));
      const int own = first + i % 2 * 8 + lane / 4, place = i / 2 * 8 + lane % 4 * 2;
      put(own, place, values.x * of_channels[i % 2]), put(own, place + 1, values.y * of_channels[i % 2]);
    }
  }
}

template <class Codec>
__global__ void __launch_bounds__(32 * kWarps) decode_kernel(const __grid_constant__ Weights p) {
  __shared__ __align__(16) float tiles[kWarps][kChannels * (kUnitDepth + kPadding)];
  float* tile = tiles[threadIdx.x / 32];
  const Place at = p.place_of(blockIdx.x);
  if (at.unit >= p.units) return;
  const int width = p.k_last ? kUnitDepth : kChannels, pitch = width + kPadding, own_row = p.own_row(at);
  const int channel_stride = p.k_last ? pitch : 1, place_stride = p.k_last ? 1 : pitch;
  decode<Codec>(p, at, [&](int channel, int place, float value) {
    tile[channel * channel_stride + place * place_stride] = value;
  });
  __syncwarp();

  // A lane stores four adjacent numbers at a time.
  const int lanes = width / 4, first_line = threadIdx.x % 32 >> (p.k_last ? 3 : 4), step = p.k_last ? 4 : 2;
  const int own = threadIdx.x % 32 % lanes * 4, column = (p.k_last ? at.unit : at.panel) * width + own;
  const int rows = column >= p.pitch ? 0 : p.k_last ? p.n : p.k;
  const int64_t first = int64_t{at.matrix} * rows * p.pitch + column;
  const auto store = [&]<class Element>(Element, bool is_float32) {
    FloatArray out;
    out.data = p.floats, out.is_float32 = is_float32;
#pragma unroll 4
    for (int i = 0; i < kChannels * kUnitDepth / 128; ++i) {
      const int line = first_line + i * step, of_line = __shfl_sync(kAllLanes, own_row, line);
      const int row = p.k_last ? at.panel * kChannels + line : of_line;
      const float4 values = *reinterpret_cast<const float4*>(tile + line * pitch + own);
      if (in_range(row, rows)) out.store4<Element>(first + int64_t{row} * p.pitch, values);
    }
  };
  p.dtype == DType::kFloat16 ? store(Float16{}, false) : store(BFloat16{}, p.dtype == DType::kFloat32);
}

}  // namespace
}  // namespace convert

void launch(Stream stream, const Decode& problem) {
  using namespace convert;
  problem.check();
  require(problem.quantized.format != Format::kFp8, "only 4-bit weights are decoded");
  Weights weights(problem);
  if (weights.tiles == 0) return;
  weights.across = weights.panels;
  with_codec(problem.quantized, [&](auto codec) {
    enqueue(stream, "launching the decoding kernel", decode_kernel<typename decltype(codec)::type>,
            {weights.tiles, 32 * kWarps}, weights);
  });
}

}  // namespace jax_cutlass
