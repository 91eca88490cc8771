#include "machine.h"

#include <algorithm>
#include <climits>
#include <stdexcept>

namespace simulator {

char* Warp::memory(Space space, uint64_t address, int bytes, int lane, bool writes) {
  if (space == Space::kGeneric) {
    space = Space(address >> kSpaceShift);
    address -= uint64_t(space) << kSpaceShift;
  }
  if (address & (bytes - 1)) throw std::runtime_error("a misaligned address");
  auto within = [&](std::span<char> memory, uint64_t offset) {
    if (offset >= memory.size() || offset + bytes > memory.size()) throw std::runtime_error("an address out of bounds");
    return &memory[offset];
  };
  const size_t local_bytes = launch.program.local_bytes;
  if (space == Space::kShared) return within(shared, uint32_t(address));
  if (space == Space::kLocal) return within({local.data() + lane * local_bytes, local_bytes}, address);
  if (space == Space::kParameter) return within(launch.parameters, address);
  char* first = reinterpret_cast<char*>(address);
  for (const Buffer& buffer : launch.buffers) {
    if (buffer.holds(first, bytes) && (buffer.is_writable || !writes)) return first;
  }
  throw std::runtime_error(writes ? "a write outside the results" : "a read outside the operands");
}

// Lanes that have diverged run in the order of their next instructions, so that they meet again as soon as they can.
void Warp::run() {
  for (Lanes waiting = 0; alive;) {
    int at = INT_MAX, meeting = INT_MAX;
    for_each_lane(alive & ~waiting, [&](int lane) { at = std::min(at, next[lane]); });
    if (at == INT_MAX) throw std::runtime_error("lanes wait for each other at different instructions");
    Lanes lanes = 0;
    for_each_lane(alive, [&](int lane) {
      lanes |= Lanes(next[lane] == at) << lane;
      if (next[lane] > at) meeting = std::min(meeting, next[lane]);
    });
    auto send = [&](Lanes which, int to) { for_each_lane(which, [&](int lane) { next[lane] = to; }); };

    while (at != meeting) {
      const Instruction& instruction = launch.program.instructions[at];
      Lanes active = lanes;
      if (instruction.guard >= 0) {
        for_each_lane(lanes, [&](int lane) {
          active ^= Lanes((registers[instruction.guard][lane] & 1) == instruction.guard_is_negated) << lane;
        });
      }
      Lanes needed = instruction.flow == Instruction::kBarrier || instruction.flow == Instruction::kWholeWarp;
      needed *= kAllLanes;
      if (instruction.flow == Instruction::kNamedLanes) {
        for_each_lane(active, [&](int lane) { needed |= get<Lanes>(instruction.operands.back(), lane); });
      }
      if (active && needed & alive & ~active) {
        waiting |= lanes;
        break;
      }
      waiting = 0;
      ++at;
      if (!active) continue;
      if (instruction.flow == Instruction::kBarrier) return send(lanes, at);
      if (instruction.flow == Instruction::kBranch && active == alive) {
        at = instruction.target;
      } else if (instruction.flow == Instruction::kBranch || instruction.flow == Instruction::kExit) {
        send(active, instruction.target);
        lanes &= ~active;
        if (instruction.flow == Instruction::kExit) alive &= ~active;
        break;
      } else {
        try {
          instruction.action(*this, active);
        } catch (const std::runtime_error& error) {
          throw std::runtime_error(error.what() + std::string(" in `") + std::string(instruction.text) + "`");
        }
      }
    }
    send(lanes, at);
  }
}

namespace {

void start(Warp& warp, unsigned first_thread, unsigned block) {
  const Launch& launch = warp.launch;
  const auto [columns, rows, layers] = launch.grid;
  const struct {
    std::string_view name;
    unsigned first, step;
  } specials[] = {{"%tid.x", first_thread, 1},     {"%laneid", 0, 1},      {"%ntid.x", launch.threads, 0},
                  {"%nctaid.x", columns, 0},       {"%nctaid.y", rows, 0}, {"%ctaid.x", block % columns, 0},
                  {"%ctaid.y", block / columns, 0}};
  for (const auto& [name, first, step] : specials) {
    const auto found = launch.program.registers.find(name);
    if (found == launch.program.registers.end()) continue;
    for_each_lane(kAllLanes, [&](int lane) { warp.set(found->second, lane, first + lane * step); });
  }
  warp.alive = kAllLanes;
  warp.next.fill(0);
  for (auto& copies : warp.copies) copies.clear();
}

}  // namespace

void run(Launch& launch) {
  const Program& program = launch.program;
  std::vector<char> shared(launch.dynamic_shared_bytes ? program.dynamic_shared_offset + launch.dynamic_shared_bytes
                                                       : program.shared_bytes);
  Warp blank{launch, shared, std::vector<char>(kLanes * program.local_bytes),
             std::vector<Warp::Register>(program.registers.size())};
  for (const auto& [slot, value] : program.constants) blank.registers[slot].fill(value);
  std::vector<Warp> warps(launch.threads / kLanes, blank);

  for (unsigned block = launch.grid[0] * launch.grid[1]; block-- > 0;) {
    std::ranges::fill(shared, kPoison);
    for (size_t i = 0; i < warps.size(); ++i) start(warps[i], i * kLanes, block);
    try {
      while (std::ranges::any_of(warps, &Warp::alive)) {
        for (size_t i = 0; i < warps.size(); ++i) warps[block % 2 ? warps.size() - 1 - i : i].run();
      }
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(error.what() + std::string(", in block ") + std::to_string(block));
    }
  }
}

}  // namespace simulator
