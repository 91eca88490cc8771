#include "kernels/streamer/stream_k.cuh"

#include <algorithm>

#include "kernels/arch/launch.h"
#include "kernels/streamer/epilogue.cuh"

namespace jax_cutlass::streamer {
namespace {

constexpr int kThreads = 256, kMostPerThread = 2;

// Blocks (b, *) finish the tile that block b of the first launch began but did not end.
template <class Element>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ Params p, int tokens, int channels) {
  __shared__ Epilogue<Element, kMaxTokens, kMaxChannels, /*kScaled=*/true> epilogue;
  const TileMap tiles(p, tokens);
  const StreamRuns runs(p, tiles.count());
  const int first = blockIdx.x;
  if (runs.begin(first) == runs.end(first)) return;
  const int index = (runs.end(first) - 1) / p.steps, last = runs.last_block(index);
  if (runs.first_block(index) != first || last == first) return;

  const Tile tile = tiles[index];
  epilogue.prepare(p, tile, channels, kThreads);
  __syncthreads();
  epilogue.write(p, tile, channels, blockIdx.y, gridDim.y, [&](int token, int channel) {
    const auto part = [&](int block) {
      return p.partials[(int64_t{runs.slot(block, index)} * tokens + token) * channels + channel];
    };
    float sum = part(first) + part(first + 1);
#pragma unroll 4
    for (int block = first + 2; block <= last; ++block) sum += part(block);
    return sum;
  });
}

}  // namespace

void finish_shared_tiles(Stream stream, DType element, const Params& params, int tokens, int channels) {
  const int accumulators = std::min(tokens, params.groups.rows) * channels;
  const LaunchConfig config{
      .blocks = params.tile_blocks, .threads = kThreads, .blocks_y = ceil_div(accumulators, kThreads * kMostPerThread)};
  with_float(element, [&]<class Element>(Element) {
    enqueue(stream, "launching the streamer's second pass", finish_kernel<Element>, config, params, tokens, channels);
  });
}

}  // namespace jax_cutlass::streamer
