// The instructions by which a warp's lanes exchange values.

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
  if (name == "elect") {
    return [slots = in.operands](Warp& warp, Lanes lanes) {
      for_each_lane(lanes, [&](int lane) {
        warp.set(slots[0], lane, std::countr_zero(lanes));
        warp.set(slots[1], lane, lane == std::countr_zero(lanes));
      });
    };
  }
  if (name == "match" && in.has("any")) {
    return fold(in, 0u, [](u32 result, u32 own, u32 value, int lane) { return result | u32(own == value) << lane; });
  }
  if (name != "vote") return {};
  if (in.has("any")) return fold(in, 0u, [](u32 result, u32, u32 value, int) { return result | value; });
  if (in.has("all")) return fold(in, 1u, [](u32 result, u32, u32 value, int) { return result & value; });
  return fold(in, 0u, [](u32 result, u32, u32 value, int lane) { return result | (value & 1) << lane; });
}

}  // namespace

Action decode_exchange(Instruction& instruction) {
  const Action action = exchange(instruction);
  if (action) instruction.flow = Instruction::kNamedLanes;
  return action;
}

}  // namespace simulator
