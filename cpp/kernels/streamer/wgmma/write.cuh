// Takes a tile's accumulators from the wgmma streamer's registers, through shared memory, to the output.
#pragma once

#include "kernels/mma/write_rows.cuh"
#include "kernels/streamer/wgmma/ring.cuh"
#include "kernels/streamer/wgmma/shape.cuh"

namespace jax_cutlass::streamer {

// Under split-K, adds up the cluster's accumulators for this block's share of the rows, in place. It returns that share
// as `[x, y)`.
template <class Shape>
CUTLASS_DEVICE int2 add_cluster(const Params& p, int rows, float* accumulators) {
  const int rank = __clusterRelativeBlockRank();
  const int2 share = {p.split.div(rank * rows), p.split.div((rank + 1) * rows)};
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = share.x * Shape::kChannels + 4 * threadIdx.x; i < share.y * Shape::kChannels; i += 4 * Shape::kThreads) {
    float4* own = reinterpret_cast<float4*>(accumulators + i / Shape::kChannels * accumulator_pitch(Shape::kChannels) +
                                            i % Shape::kChannels);
    float4 parts[kMaxSplit], sum = {};
    CUTLASS_PRAGMA_UNROLL
    for (int peer = 0; peer < kMaxSplit; ++peer) {
      parts[peer] = peer < p.split.divisor ? *static_cast<float4*>(__cluster_map_shared_rank(own, peer)) : float4{};
    }
    CUTLASS_PRAGMA_UNROLL
    for (const float4& part : parts) sum = axpy(1, part, sum);
    *own = sum;
  }
  __cluster_barrier_arrive_relaxed();
  return share;
}

// Stores at least the rows `[first, end)`, from `to` on.
template <class Shape>
CUTLASS_DEVICE void share_accumulators(const float (&accumulators)[Shape::kAccumulators], int first, int end,
                                       float* to) {
  constexpr int kPitch = accumulator_pitch(Shape::kChannels);
  if constexpr (Shape::kIsSwapped) {
    float* own = to + (lane() % 4 * 2 - first) * kPitch + threadIdx.x / 32 * 16 + lane() / 4;
    CUTLASS_PRAGMA_UNROLL
    for (int row = 0; row < Shape::kTokens; row += 8) {
      if (row >= end) break;
      if (row < first) continue;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * Shape::kWarpStrips; ++i) {
        const int channel = i / 4 * (Shape::kChannels / 2) + i / 2 % 2 * 8;
        own[(row + i % 2) * kPitch + channel] = accumulators[i / 4 * (Shape::kTokens / 2) + row / 2 + i % 4];
      }
    }
  } else {
    float* own = to + (threadIdx.x / 32 * 16 + lane() / 4) * kPitch + lane() % 4 * 2;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Shape::kAccumulators; i += 2) {
      *reinterpret_cast<float2*>(own + i / 2 % 2 * 8 * kPitch + i / 4 * 8) = {accumulators[i], accumulators[i + 1]};
    }
  }
}

template <class Element, class Shape, class Terms>
CUTLASS_DEVICE void write_tile(const Params& p, const Tile& tile, const Terms& terms,
                               const float (&accumulators)[Shape::kAccumulators], float* shared) {
  const auto sync = [] { ptx::sync(1, Shape::kThreads); };
  if (takes_one_tile<Shape>(p)) sync();
  const int room_rows = takes_one_tile<Shape>(p) ? Shape::kTokens : Shape::kRoomRows;
  int first = 0;
  CUTLASS_PRAGMA_NO_UNROLL
  do {
    const int rows = min(tile.rows - first, room_rows);
    share_accumulators<Shape>(accumulators, first, first + rows, shared);
    const int2 own = p.split.divisor > 1 ? add_cluster<Shape>(p, rows, shared) : int2{0, rows};
    sync();
    const auto write = [&]<bool kAdjacent>() {
      const Columns<Element, Shape::kChannels, kAdjacent> columns(p.n, tile.strip, strip_width(p, Shape::kChannels));
      write_rows<Shape, true>(p, columns, terms.rows + first + own.x, own.y - own.x, terms,
                              shared + own.x * accumulator_pitch(Shape::kChannels));
    };
    p.n % 8 == 0 && !p.atomic ? write.template operator()<true>() : write.template operator()<false>();
    __syncwarp();
    // A block's shared memory must outlive the others' reads of it.
    if (p.split.divisor > 1) __cluster_barrier_wait();
    if (Shape::kIsPersistent) sync();
  } while (Shape::kRoomRows < Shape::kTokens && (first += room_rows) < tile.rows);
}

}  // namespace jax_cutlass::streamer
