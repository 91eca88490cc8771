// Lists the experts that a few tokens take. Every block of both projections makes the same list for itself, which is
// quicker than waiting for a launch that does.
#pragma once

#include "kernels/routing/chooser.cuh"

namespace jax_cutlass::decode {

constexpr int kMaxTokens = 8;  // Token `t` has column `t` of every MMA.
constexpr int kMaxSlots = 128;

struct alignas(4) Tile {
  uint16_t group;   // This is the expert, or 0 for the shared one.
  uint16_t tokens;  // Each token of the tile has a bit.
};

// Counts the tokens of `tokens` that come before `token`.
CUTLASS_DEVICE int rank_among(uint32_t tokens, int token) { return __popc(tokens & ((1u << token) - 1)); }

// The list lives in shared memory. The routed experts' slots and tiles come first, and then the shared expert's.
class Tiles {
 public:
  // A whole block calls this, with a warp for each token and `kMaxSlots` threads or more. It ends with a barrier.
  CUTLASS_DEVICE void find(const Chooser& chooser, bool has_shared, int tile_tokens, bool needs_gates) {
    const int top_k = chooser.rule.top_k, routed_slots = chooser.tokens * top_k;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (const int token = warp; token < chooser.tokens) {
      chooser.choose(token, ids_ + token * top_k, gates_ + token * top_k, needs_gates);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int j = lane; j < top_k; j += 32) owners_[token * top_k + j] = token;
      const float gate = has_shared && needs_gates ? chooser.shared_gate(token) : 0.f;
      const int slot = routed_slots + token;
      if (has_shared && lane == 0) ids_[slot] = -1, gates_[slot] = gate, owners_[slot] = token;
    }
    __syncthreads();

    // A thread takes a slot. The first of every `tile_tokens` slots of an expert opens a tile.
    const int slots = routed_slots + has_shared * chooser.tokens;
    int id = 0;
    uint32_t tokens = 0;
    if (threadIdx.x < slots) {
      id = ids_[threadIdx.x];
      int earlier = 0, room = tile_tokens;
#pragma unroll 4
      for (int slot = 0; slot < slots; ++slot) {
        const bool is_same = ids_[slot] == id, joins = is_same && slot >= threadIdx.x && room > 0;
        earlier += is_same && slot < threadIdx.x;
        tokens |= uint32_t{joins} << owners_[slot];
        room -= joins;
      }
      if (earlier & (tile_tokens - 1)) tokens = 0;
    }
    const uint32_t openers = __ballot_sync(kAllLanes, tokens);
    if (lane == 0 && warp < kMaxSlots / 32) counts_[warp] = __popc(openers);
    __syncthreads();

    if (tokens) {
      int index = rank_among(openers, lane);
      CUTLASS_PRAGMA_UNROLL
      for (int other = 0; other < kMaxSlots / 32; ++other) index += other < warp ? counts_[other] : 0;
      tiles_[index] = {uint16_t(max(id, 0)), uint16_t(tokens)};
      CUTLASS_PRAGMA_NO_UNROLL
      for (int slot = threadIdx.x; needs_gates && slot < slots; ++slot) {
        if (ids_[slot] == id) slots_[index][owners_[slot]] = slot;
      }
    }
    __syncthreads();
  }

  CUTLASS_DEVICE int count() const { return counts_[0] + counts_[1] + counts_[2] + counts_[3]; }
  CUTLASS_DEVICE Tile operator[](int index) const { return tiles_[index]; }

  // The token must be one of the tile's.
  CUTLASS_DEVICE float gate(int index, int token) const { return gates_[slots_[index][token]]; }

 private:
  alignas(16) int counts_[kMaxSlots / 32];
  int ids_[kMaxSlots];
  float gates_[kMaxSlots];
  Tile tiles_[kMaxSlots];
  uint8_t owners_[kMaxSlots], slots_[kMaxSlots][kMaxTokens];
};

}  // namespace jax_cutlass::decode
