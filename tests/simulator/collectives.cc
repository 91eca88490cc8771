// The instructions that lanes run together: exchanges, ldmatrix and mma.

#include <algorithm>
#include <limits>

#include "decode.h"

namespace simulator {
namespace {

// The operands are the result, perhaps a predicate, the value, a lane or a distance, its bounds, and the lanes.
Action shuffle(const Instruction& in) {
  return [slots = in.operands, mode = in.words[2]](Warp& warp, Lanes lanes) {
    const Warp::Register values = warp.registers[slots.end()[-4]];
    const bool up = mode == "up", down = mode == "down", butterfly = mode == "bfly";
    for_each_lane(lanes, [&](int lane) {
      const int by = warp.get<int>(slots.end()[-3], lane) & 31, bounds = warp.get<int>(slots.end()[-2], lane);
      const int segment = bounds >> 8 & 31, first = lane & segment, limit = first | (bounds & 31 & ~segment);
      const int source = up ? lane - by : down ? lane + by : butterfly ? lane ^ by : first | (by & ~segment);
      const bool valid = up ? source >= limit : source <= limit;
      warp.set(slots[0], lane, !valid ? values[lane] : lanes >> source & 1 ? values[source] : ~uint64_t{0});
      if (slots.size() == 6) warp.set(slots[1], lane, valid);
    });
  };
}

// Folds `step(result, own value, other value, other lane)` over the lanes that each lane names.
template <class T, class Step>
Action fold(const Instruction& in, T initial, Step step) {
  return [=, slots = in.operands](Warp& warp, Lanes lanes) {
    const Warp::Register values = warp.registers[slots[1]];
    for_each_lane(lanes, [&](int lane) {
      T result = initial;
      for_each_lane(lanes & warp.get<Lanes>(slots[2], lane),
                    [&](int other) { result = step(result, T(values[lane]), T(values[other]), other); });
      warp.set(slots[0], lane, result);
    });
  };
}

template <class T>
Action reduction(const Instruction& in) {
  using Limits = std::numeric_limits<T>;
  if (in.has("add")) return fold(in, T{0}, [](T result, T, T value, int) { return result + value; });
  if (in.has("min")) return fold(in, Limits::max(), [](T result, T, T value, int) { return std::min(result, value); });
  if (in.has("max")) return fold(in, Limits::min(), [](T result, T, T value, int) { return std::max(result, value); });
  return {};
}

Action exchange(const Instruction& in) {
  using u32 = uint32_t;
  const std::string_view name = in.words[0];
  if (name == "shfl") return shuffle(in);
  if (name == "redux") return in.has("s32") ? reduction<int>(in) : reduction<u32>(in);
  if (name == "bar" && in.has("warp")) return [](Warp&, Lanes) {};
  if (name == "match" && in.has("any")) {
    return fold(in, 0u, [](u32 result, u32 own, u32 value, int lane) { return result | u32(own == value) << lane; });
  }
  if (name != "vote") return {};
  if (in.has("any")) return fold(in, 0u, [](u32 result, u32, u32 value, int) { return result | value; });
  if (in.has("all")) return fold(in, 1u, [](u32 result, u32, u32 value, int) { return result & value; });
  return fold(in, 0u, [](u32 result, u32, u32 value, int lane) { return result | (value & 1) << lane; });
}

// Lane `8 * i + row` names a row of matrix `i`, and lane `4 * row + pair` gets two of its elements.
Action load_matrices(const Instruction& in) {
  return [slots = in.operands, offset = in.offset, transposes = in.has("trans")](Warp& warp, Lanes) {
    const Warp::Register addresses = warp.registers[slots.back()];
    for (size_t i = 0; i + 1 < slots.size(); ++i) {
      uint16_t matrix[8][8];
      for (int row = 0; row < 8; ++row) {
        std::memcpy(matrix[row], warp.memory(Space::kShared, addresses[8 * i + row] + offset, 16, 0, false), 16);
      }
      for_each_lane(kAllLanes, [&](int lane) {
        auto at = [&](int column) -> uint32_t {
          return transposes ? matrix[column][lane / 4] : matrix[lane / 4][column];
        };
        warp.set(slots[i], lane, at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16);
      });
    }
  };
}

// 16 x 8, by as much of k as fills 32 bytes. The operands are four of D, four of A, two of B and four of C.
template <class Narrow>
Action multiply(const Instruction& in) {
  constexpr int kPerWord = 4 / sizeof(Narrow), kDepth = 8 * kPerWord, kBits = 8 * sizeof(Narrow);
  return [slots = in.operands, values = values_of<Narrow>()](Warp& warp, Lanes) {
    float a[16][kDepth], b[kDepth][8], d[16][8];
    for_each_lane(kAllLanes, [&](int lane) {
      const int row = lane / 4, quad = lane % 4;
      for (int j = 0; j < kPerWord; ++j) {
        auto value = [&](int slot) { return values[warp.get<uint32_t>(slot, lane) >> j * kBits & ((1 << kBits) - 1)]; };
        const int k = quad * kPerWord + j;
        for (int i = 0; i < 4; ++i) a[row + i % 2 * 8][k + i / 2 * kDepth / 2] = value(slots[4 + i]);
        for (int i = 0; i < 2; ++i) b[k + i * kDepth / 2][row] = value(slots[8 + i]);
      }
      for (int i = 0; i < 4; ++i) d[row + i / 2 * 8][2 * quad + i % 2] = warp.get<float>(slots[10 + i], lane);
    });
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < kDepth; ++k) {
        for (int column = 0; column < 8; ++column) d[row][column] += a[row][k] * b[k][column];
      }
    }
    for_each_lane(kAllLanes, [&](int lane) {
      for (int i = 0; i < 4; ++i) warp.set(slots[i], lane, d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    });
  };
}

Action matrices(const Instruction& in) {
  if (in.words[0] == "ldmatrix") return load_matrices(in);
  if (in.has("m16n8k16") && in.has("bf16")) return multiply<__nv_bfloat16>(in);
  if (in.has("m16n8k16") && in.has("f16")) return multiply<__half>(in);
  return in.has("m16n8k32") && in.has("e4m3") ? multiply<__nv_fp8_e4m3>(in) : nullptr;
}

}  // namespace

Action decode_collective(Instruction& instruction) {
  Action action = exchange(instruction);
  if (action) {
    instruction.flow = Instruction::kNamedLanes;
  } else if ((action = matrices(instruction))) {
    instruction.flow = Instruction::kWholeWarp;
  }
  return action;
}

}  // namespace simulator
