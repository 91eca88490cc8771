// A kernel's PTX, parsed. Every operand is a register: numbers, symbols and special registers are loaded beforehand.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace simulator {

struct Warp;
using Lanes = uint32_t;
using Action = std::function<void(Warp&, Lanes)>;

struct Instruction {
  enum Flow { kPlain, kBranch, kExit, kBarrier, kWholeWarp, kNamedLanes };

  std::string_view text;
  std::vector<std::string_view> words;  // The opcode, split at its dots
  std::vector<int> operands;            // With lists and `a|b` flattened
  int64_t offset = 0;                   // Of the last address
  int64_t first_offset = 0;             // Of the first
  int first_list = 0;                   // The length of the first operand, if it is a list
  int guard = -1;
  bool guard_is_negated = false;

  Flow flow = kPlain;  // A `kNamedLanes` instruction waits for the lanes in its last operand.
  int target = 0;
  Action action;

  bool has(std::string_view word) const;
};

struct Program {
  // `entry` runs from a kernel's `.entry` to its end. `module` is where its dynamic shared memory is declared.
  Program(std::string_view entry, std::string_view module);

  struct Parameter {
    size_t offset, bytes;
  };

  std::vector<Instruction> instructions;
  std::map<std::string_view, int> registers;
  std::map<int, uint64_t> constants;
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0, local_bytes = 0, shared_bytes = 0, dynamic_shared_offset = 0;
  unsigned max_threads = 1024;
};

// Sets `flow` and `action`, or throws if the instruction is not simulated.
void decode(Instruction& instruction);

}  // namespace simulator
