// A kernel's PTX, parsed. Every operand is a register: numbers, symbols and special registers are loaded beforehand.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace simulator {

struct Warp;
using Lanes = uint32_t;
using Action = std::function<void(Warp&, Lanes)>;

struct Instruction {
  enum Flow { kPlain, kBranch, kExit, kWholeWarp, kNamedLanes };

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
  std::function<bool(Warp&, Lanes)> is_ready;  // If it is set, the lanes wait until it agrees.
  Action action;

  bool has(std::string_view word) const;
};

struct Program {
  // `module` is a file's text, without comments, and the kernel's `.entry` starts at `begin`.
  Program(std::string_view module, size_t begin);

  struct Parameter {
    size_t offset, bytes;
  };

  std::vector<Instruction> instructions;
  std::unordered_map<std::string, int> registers;
  std::map<int, uint64_t> constants;
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0, local_bytes = 0, shared_bytes = 0, dynamic_shared_offset = 0;
  unsigned max_threads = 1024, cluster_size = 1;
};

// Sets `flow` and `action`, or throws if the instruction is not simulated.
void decode(Instruction& instruction);

}  // namespace simulator
