#include "decode.h"

namespace simulator {

void decode(Instruction& in) {
  const std::string_view name = in.words[0];
  if (name == "bra" || name == "ret" || name == "exit") {
    in.flow = name == "bra" ? Instruction::kBranch : Instruction::kExit;
  } else if (name == "trap") {
    in.action = [](Warp&, Lanes) { expect(false, "a trap"); };
  } else if (name == "nanosleep") {
    in.action = [](Warp&, Lanes) { expect(false, "a wait for something that no earlier block has done"); };
  } else if (name == "griddepcontrol" && in.has("launch_dependents")) {
    in.action = [](Warp& warp, Lanes) { warp.launch.has_released = true; };
  } else if (name == "createpolicy" || name == "prefetch" || in.has("prefetch") || name == "fence" ||
             name == "setmaxnreg" || name == "griddepcontrol") {
    in.action = [](Warp&, Lanes) {};
  } else if (!(in.action = decode_barrier(in)) && !(in.action = decode_exchange(in)) &&
             !(in.action = decode_matrices(in)) && !(in.action = decode_tma(in)) && !(in.action = decode_memory(in)) &&
             !(in.action = decode_arithmetic(in))) {
    throw std::runtime_error("the simulator lacks `" + std::string(in.text) + "`");
  }
}

}  // namespace simulator
