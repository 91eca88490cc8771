#include "decode.h"

#include <stdexcept>

namespace simulator {

void decode(Instruction& instruction) {
  const std::string_view name = instruction.words[0];
  if (name == "bra" || name == "ret" || name == "exit") {
    instruction.flow = name == "bra" ? Instruction::kBranch : Instruction::kExit;
  } else if (instruction.text == "bar.sync 0") {
    instruction.flow = Instruction::kBarrier;
  } else if (name == "trap") {
    instruction.action = [](Warp&, Lanes) { throw std::runtime_error("a trap"); };
  } else if (!(instruction.action = decode_collective(instruction)) &&
             !(instruction.action = decode_memory(instruction)) &&
             !(instruction.action = decode_arithmetic(instruction))) {
    throw std::runtime_error("the simulator lacks `" + std::string(instruction.text) + "`");
  }
}

}  // namespace simulator
