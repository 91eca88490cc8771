// What the files that give instructions their meaning share. Each `decode_*` returns no action for another's opcode.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "machine.h"

namespace simulator {

Action decode_arithmetic(const Instruction& instruction);
Action decode_memory(const Instruction& instruction);
Action decode_tma(const Instruction& instruction);
Action decode_barrier(Instruction& instruction);
Action decode_exchange(Instruction& instruction);
Action decode_matrices(Instruction& instruction);

template <class Function>
Action each_lane(Function function) {
  return [=](Warp& warp, Lanes lanes) { for_each_lane(lanes, [&](int lane) { function(warp, lane); }); };
}

// `commit_group`, `wait_group` or `wait_all`, on each lane's `groups`.
inline Action commit_or_wait(const Instruction& in, std::array<Groups, kLanes> Warp::* groups) {
  return each_lane([=, slots = in.operands, commits = in.has("commit_group")](Warp& warp, int lane) {
    Groups& own = (warp.*groups)[lane];
    commits ? own.commit() : own.wait(slots.empty() ? -1 : warp.get<int>(slots[0], lane));
  });
}

// A shared address under the swizzle of 128 bytes.
constexpr uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// Calls `make` with a value of the integer type that PTX names so.
template <class Make>
Action with_integer(std::string_view type, Make make) {
  const std::string_view bits = type.substr(1);
  const bool is_signed = type[0] == 's';
  if (bits == "8") return is_signed ? make(int8_t{}) : make(uint8_t{});
  if (bits == "16") return is_signed ? make(int16_t{}) : make(uint16_t{});
  if (bits == "32") return is_signed ? make(int32_t{}) : make(uint32_t{});
  if (bits == "64") return is_signed ? make(int64_t{}) : make(uint64_t{});
  return {};
}

// `operand 0 = function(operand 1, ...)` in each lane, with the operands read as `Sources`.
template <class... Sources, class Function>
Action lanewise(const Instruction& instruction, Function function) {
  if (instruction.operands.size() != 1 + sizeof...(Sources)) return {};
  return [&]<size_t... I>(std::index_sequence<I...>) -> Action {
    return [function, to = instruction.operands[0], from = std::array{instruction.operands[1 + I]...}](Warp& warp,
                                                                                                       Lanes lanes) {
      for_each_lane(lanes, [&](int lane) { warp.set(to, lane, function(warp.get<Sources>(from[I], lane)...)); });
    };
  }(std::index_sequence_for<Sources...>());
}

// The number that `bits` stand for in a narrow float type, from a table.
template <class Narrow>
const float* values_of() {
  static const std::vector<float> values = [] {
    std::vector<float> values;
    for (uint32_t bits = 0; bits < 1 << 8 * sizeof(Narrow); ++bits) {
      Narrow narrow;
      std::memcpy(static_cast<void*>(&narrow), &bits, sizeof narrow);
      values.push_back(float(narrow));
    }
    return values;
  }();
  return values.data();
}

}  // namespace simulator
