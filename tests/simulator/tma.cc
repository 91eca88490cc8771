// Copies of boxes between global and shared memory.

#include "tma.h"

#include <algorithm>

#include "barriers.h"
#include "decode.h"

namespace simulator {
namespace {

constexpr unsigned kMaxRank = 5;

// Along the first axis, everything counts bytes.
struct TensorMap {
  uint64_t data, pitches[kMaxRank], lengths[kMaxRank];
  uint16_t box[kMaxRank], rank, element_bytes;
  bool is_swizzled, rounds;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

// Up to 16 bytes of a box. `global` is null if they all lie outside the tensor.
struct Chunk {
  char* global;
  int bytes;
  uint32_t shared;
  bool rounds;
};

// Rounds float32 to the nearest TF32, with ties to even.
void round_to_tf32(char* chunk) {
  for (uint32_t& word : std::span(reinterpret_cast<uint32_t*>(chunk), 4)) {
    if ((word & 0x7fffffff) <= 0x7f800000) word = (word + 0xfff + (word >> 13 & 1)) & 0xffffe000;
  }
}

std::vector<Chunk> chunks_of(Warp& warp, int lane, std::span<const int> map_and_corner, uint32_t shared, bool stores) {
  TensorMap map;
  const uint64_t address = warp.get<uint64_t>(map_and_corner[0], lane);
  std::memcpy(&map, warp.memory(Space::kGeneric, address, sizeof map, lane, false, 64), sizeof map);
  expect(map.rank + 1u == map_and_corner.size(), "a descriptor that is empty, or of another rank");
  const int64_t first_byte = int64_t{warp.get<int>(map_and_corner[1], lane)} * map.element_bytes;
  expect(first_byte % 16 == 0 && shared % 128 == 0, "a misaligned box");

  int lines = 1;
  for (int axis = 1; axis < map.rank; ++axis) lines *= map.box[axis];
  std::vector<Chunk> chunks;
  for (int line = 0; line < lines; ++line) {
    uint64_t start = map.data;
    bool is_inside = true;
    for (int axis = 1, rest = line; axis < map.rank; rest /= map.box[axis++]) {
      const uint64_t index = int64_t{warp.get<int>(map_and_corner[1 + axis], lane)} + rest % map.box[axis];
      is_inside &= index < map.lengths[axis];
      start += index * map.pitches[axis];
    }
    for (int64_t byte = first_byte; byte < first_byte + map.box[0]; byte += 16, shared += 16) {
      const int bytes = is_inside && byte >= 0 ? std::clamp<int64_t>(map.lengths[0] - byte, 0, 16) : 0;
      chunks.push_back({bytes ? warp.memory(Space::kGlobal, start + byte, bytes, lane, stores, 16) : nullptr, bytes,
                        map.is_swizzled ? swizzled(shared) : shared, map.rounds});
    }
  }
  return chunks;
}

// The operands are the target, the descriptor and the corner, the barrier, and perhaps the blocks to send to.
Action load(const Instruction& in, int rank) {
  return each_lane([=, slots = in.operands, multicasts = in.has("multicast::cluster")](Warp& warp, int lane) {
    const auto chunks = chunks_of(warp, lane, {&slots[1], rank + 1u}, warp.get<uint32_t>(slots[0], lane), false);
    const uint32_t barrier = warp.get<uint32_t>(slots[rank + 2], lane);
    for_each_lane(multicasts ? warp.get<uint16_t>(slots[rank + 3], lane) : 1 << warp.rank, [&](int block) {
      auto target = [=, &warp](const Chunk& chunk) {
        return warp.memory(Space::kShared, in_block(chunk.shared, block), 16, 0, true);
      };
      for (const Chunk& chunk : chunks) std::memset(target(chunk), kPoison, 16);
      warp.cluster.in_flight.push_back([=, &warp] {
        for (const Chunk& chunk : chunks) {
          char* to = target(chunk);
          std::fill(std::copy_n(chunk.global, chunk.bytes, to), to + 16, 0);
          if (chunk.rounds) round_to_tf32(to);
        }
        Mbarrier::at(warp, in_block(barrier, block)).update(0, -16 * int(chunks.size()));
      });
    });
  });
}

// The operands are the descriptor and the corner, then the source.
Action store(const Instruction& in, int rank) {
  return each_lane([=, slots = in.operands](Warp& warp, int lane) {
    const auto chunks = chunks_of(warp, lane, {&slots[0], rank + 1u}, warp.get<uint32_t>(slots.back(), lane), true);
    warp.bulk_stores[lane].add([=, &warp] {
      for (const Chunk& chunk : chunks) {
        std::copy_n(warp.memory(Space::kShared, chunk.shared, 16, 0, false), chunk.bytes, chunk.global);
      }
    });
  });
}

}  // namespace

Action decode_tma(const Instruction& in) {
  if (in.words[0] != "cp" || !in.has("bulk")) return {};
  if (!in.has("tensor")) return commit_or_wait(in, &Warp::bulk_stores);
  const int rank = in.words[4][0] - '0';
  return in.has("bulk_group") ? store(in, rank) : load(in, rank);
}

CUresult encode_tensor_map(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* lengths, const cuuint64_t* pitches, const cuuint32_t* box,
                           const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  const bool is_wide = type == CU_TENSOR_MAP_DATA_TYPE_UINT64, rounds = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  TensorMap map{.data = reinterpret_cast<uint64_t>(data),
                .rank = uint16_t(rank),
                .element_bytes = uint16_t(is_wide  ? 8
                                          : rounds ? 4
                                                   : 1 << type),
                .is_swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
                .rounds = rounds};
  bool is_valid = (type <= CU_TENSOR_MAP_DATA_TYPE_UINT32 || is_wide || rounds) && rank <= kMaxRank &&
                  map.data % 16 == 0 && !interleave && !fill;
  for (unsigned axis = 0; is_valid && axis < rank; ++axis) {
    const int unit = axis == 0 ? map.element_bytes : 1;
    map.lengths[axis] = lengths[axis] * unit;
    map.box[axis] = box[axis] * unit;
    map.pitches[axis] = axis == 0 ? 0 : pitches[axis - 1];
    is_valid = lengths[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256 && steps[axis] == 1 &&
               map.pitches[axis] % 16 == 0 && map.pitches[axis] < 1ull << 40;
  }
  is_valid &= map.is_swizzled ? map.box[0] == 128 : !swizzle && map.box[0] % 16 == 0;
  std::memcpy(encoded, &map, sizeof map);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace simulator
