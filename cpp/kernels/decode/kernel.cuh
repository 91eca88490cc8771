// One kernel runs both projections, so that they agree on the tiles and share the instruction cache.
//
// A block takes items in turn, and its warps share out an item's chunks. Going up, an item is 16 columns of one tile's
// activation. Going down, it is 16 columns of the result, from all the tiles, so the combine is its epilogue.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/common/float_bits.cuh"
#include "kernels/decode/chunk.cuh"

namespace jax_cutlass::decode {

constexpr int kMinWarps = kMaxSlots / 32, kMaxWarps = 16, kMinStages = 2, kMaxStages = 4;

// Under PDL a block of each projection shares a multiprocessor's registers, and they have so many warps together.
#if __CUDA_ARCH__ >= 900
constexpr int kResidentWarps = 28;
#else
constexpr int kResidentWarps = kMaxWarps;
#endif

struct Params {
  Matrix matrices[2];  // The routed experts', then the shared one's
  Chooser chooser;
  const uint16_t* x;
  FloatArray residual, out;
  int x_pitch, out_pitch;
  int tile_tokens, shared_tiles;
  int stages, stage_bytes;
  bool is_down, next_overlaps;
};

// A warp's job in a round is one chunk, or none if the item has too few. It is noted beside the stage that it fills.
struct alignas(16) Job {
  enum Flag { kHasItem = 1, kHasChunk = 2, kEndsItem = 4, kIsShared = 8, kIsUp = 16 };

  int column, step;
  Tile tile;
  uint16_t tile_index, flags;
};

// Shared memory holds this, then each warp's stages, then each warp's sums for an item as `[token][channel]`.
struct alignas(128) Header {
  Matrix matrices[2];  // Copying them before the PDL wait keeps the constant cache's misses off the critical path.
  Tiles tiles;
  Job jobs[kMaxWarps][kMaxStages];

  CUTLASS_DEVICE Chunk chunk(const Job& job) const {
    return {.m = matrices[bool(job.flags & Job::kIsShared)],
            .column = job.column,
            .step = job.step,
            .group = job.tile.group,
            .tile = job.tile_index,
            .tokens = job.tile.tokens,
            .is_up = bool(job.flags & Job::kIsUp)};
  }
};

// Deals out a warp's jobs. The tiles' strips going up, or their steps going down, are laid end to end as places, with
// `per_tile` for each tile.
class Schedule {
 public:
  CUTLASS_DEVICE Schedule(const Params& p, const Header& header)
      : routed_tiles_(header.tiles.count() - p.shared_tiles),
        routed_places_(routed_tiles_ * header.matrices[0].per_tile.divisor),
        places_(routed_places_ + p.shared_tiles * header.matrices[1].per_tile.divisor) {}

  // A block has an even number of warps, so the odd ones have all of a gated product's up half.
  CUTLASS_DEVICE Job next(const Params& p, const Header& header, int warp) {
    if (p.is_down ? item_ * kChannels >= p.out_pitch : item_ >= places_) return {};
    const int gated = p.matrices[0].gated, index = first_ + warp, place = p.is_down ? min(index, places_ - 1) : item_;
    const bool is_shared = place >= routed_places_;
    const Matrix& m = header.matrices[is_shared];
    const int chunks = p.is_down ? places_ : m.steps << gated;
    int rest;
    const int tile = m.per_tile.divmod(rest, place - is_shared * routed_places_) + is_shared * routed_tiles_;
    first_ += blockDim.x / 32;
    const bool ends_item = first_ >= chunks;
    const Job job{.column = (p.is_down ? item_ : rest) * kChannels,
                  .step = p.is_down ? rest : index >> gated,
                  .tile = header.tiles[tile],
                  .tile_index = uint16_t(tile),
                  .flags = uint16_t(Job::kHasItem + (index < chunks) * Job::kHasChunk + ends_item * Job::kEndsItem +
                                    is_shared * Job::kIsShared + (index & gated) * Job::kIsUp)};
    if (ends_item) first_ = 0, item_ += gridDim.x;
    return job;
  }

 private:
  int routed_tiles_, routed_places_, places_;
  int item_ = blockIdx.x, first_ = 0;  // In this round of the item, the first warp has chunk `first_`.
};

CUTLASS_DEVICE void wait_for_oldest(int stages) {
  static_assert(kMinStages == 2 && kMaxStages == 4);
  stages == 2 ? cute::cp_async_wait<1>() : stages == 3 ? cute::cp_async_wait<2>() : cute::cp_async_wait<3>();
  __syncwarp();
}

// Adds a staged chunk's product to `totals`. Going down, that is where the gates apply.
template <class Element>
CUTLASS_DEVICE void accumulate(const Params& p, const Tiles& tiles, const Chunk& c, const char* stage,
                               float (&totals)[4]) {
  float sums[4] = {};
  multiply<Element>(c, stage, sums);
  const int first = fresh_lane() % 4 * 2;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (!(c.tokens >> (first + i) & 1)) continue;
    const float gate = p.is_down ? tiles.gate(c.tile, first + i) : 1.f;
    totals[i] = fmaf(gate, sums[i], totals[i]), totals[i + 2] = fmaf(gate, sums[i + 2], totals[i + 2]);
  }
}

// Adds up the warps' `totals` in a fixed order, and writes `c`'s item. A thread takes one column of one token.
template <class Element>
CUTLASS_DEVICE void write_item(const Params& p, const Chunk& c, const float (&totals)[4], uint32_t residual,
                               float* sums) {
  // Unless `per_warp` is opaque, the compiler keeps its multiples in registers throughout the main loop.
  const int lane = fresh_lane(), per_warp = ptx::opaque(p.chooser.tokens * kChannels);
  __syncthreads();  // The last item's sums have been read.
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int place = (lane % 4 * 2 + i % 2) * kChannels + lane / 4 + i / 2 * 8;
    if (place < per_warp) sums[threadIdx.x / 32 * per_warp + place] = totals[i];
  }
  __syncthreads();
  if (threadIdx.x >= per_warp) return;

  float halves[2] = {};
  CUTLASS_PRAGMA_UNROLL
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    halves[warp % 2] += 32 * warp < blockDim.x ? sums[warp * per_warp + threadIdx.x] : 0.f;
  }
  const int token = threadIdx.x / kChannels, column = c.column + threadIdx.x % kChannels;
  if (column >= c.m.n || !(p.is_down || c.tokens >> token & 1)) return;
  float value = c.m.gated ? halves[0] : halves[0] + halves[1];
  int row = token;
  if (p.is_down) {
    value += from_bits<Element>(p.residual, residual);
  } else {
    c.m.activation.visit([&](auto function) { value = function(value, c.m.gated ? halves[1] : 1.f).value; });
    row = c.tile * p.tile_tokens + rank_among(c.tokens, token);
  }
  p.out.store<Element>(int64_t{row} * p.out_pitch + column, value);
}

template <class Element>
__global__ void __launch_bounds__(32 * kResidentWarps, 1) decode_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = threadIdx.x; i < sizeof(p.matrices) / 4; i += blockDim.x) {
    reinterpret_cast<uint32_t*>(memory)[i] = reinterpret_cast<const uint32_t*>(p.matrices)[i];
  }

  // The down projection starts once the up one has passed its wait, and so finds the logits written.
  if (!p.is_down) pdl_wait(p.next_overlaps);
  header.tiles.find(p.chooser, p.shared_tiles > 0, p.tile_tokens, /*needs_gates=*/p.is_down);
  Schedule schedule(p, header);

  // A turn multiplies a stage and refills it. Those before 0 only fill the ring. Going down they do that twice: with
  // the weights while the up projection still runs, and then with its rows.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  float totals[4] = {};
  CUTLASS_PRAGMA_NO_UNROLL
  for (int turn = -(1 + p.is_down) * p.stages, slot = 0;; ++turn, slot = slot + 1 == p.stages ? 0 : slot + 1) {
    char* stage = memory + sizeof(Header) + (warp * p.stages + slot) * p.stage_bytes;
    if (p.is_down && turn == -p.stages) pdl_wait(p.next_overlaps);
    const bool takes_rows = turn >= -p.stages, takes_weights = !(p.is_down && takes_rows && turn < 0);
    Job staged = turn >= 0 || !takes_weights ? header.jobs[warp][slot] : Job{};
    staged.flags = __shfl_sync(kAllLanes, staged.flags, 0);  // This tells the compiler that the warp stays together.

    // 1. Multiply the oldest stage.
    uint32_t residual = 0;
    if (turn >= 0) {
      if (!(staged.flags & Job::kHasItem)) return;
      if (p.residual && staged.flags & Job::kEndsItem) {
        const int token = threadIdx.x / kChannels, column = staged.column + threadIdx.x % kChannels;
        if (token < p.chooser.tokens && column < p.out_pitch)
          residual = load_bits(p.residual, token * p.out_pitch + column);
      }
      wait_for_oldest(p.stages);
      if (staged.flags & Job::kHasChunk) accumulate<Element>(p, header.tiles, header.chunk(staged), stage, totals);
    }

    // 2. Refill it.
    const Job job = takes_weights ? schedule.next(p, header, warp) : staged;
    __syncwarp();
    if (fresh_lane() == 0) header.jobs[warp][slot] = job;
    if (job.flags & Job::kHasChunk) {
      const Chunk c = header.chunk(job);
      const uint32_t address = ptx::shared_address(stage);
      if (takes_weights) load_values(c, address), load_terms(c, address);
      if (takes_rows) {
        load_rows(c, address, [&](int token, int rank) {
          return p.x + int64_t{p.is_down ? c.tile * p.tile_tokens + rank : token} * p.x_pitch;
        });
      }
    }
    if (takes_rows) cute::cp_async_fence();

    // 3. Write the item, if that was its last round.
    if (turn >= 0 && staged.flags & Job::kEndsItem) {
      char* sums = memory + sizeof(Header) + blockDim.x / 32 * p.stages * p.stage_bytes;
      write_item<Element>(p, header.chunk(staged), totals, residual, reinterpret_cast<float*>(sums));
      for (float& total : totals) total = 0;
    }
  }
}

}  // namespace jax_cutlass::decode
