#include "machine.h"

#include <algorithm>
#include <climits>

namespace simulator {

char* Warp::memory(Space space, uint64_t address, int bytes, int lane, bool writes, int alignment) {
  if (space == Space::kGeneric) {
    space = Space(address >> kSpaceShift);
    address -= uint64_t(space) << kSpaceShift;
  }
  expect((address & ((alignment ? alignment : bytes) - 1)) == 0, "a misaligned address");
  auto within = [&](std::span<char> memory, uint64_t offset) {
    expect(offset < memory.size() && offset + bytes <= memory.size(), "an address out of bounds");
    return &memory[offset];
  };
  if (space == Space::kShared) {
    const uint32_t named = uint32_t(address) >> kRankShift;
    expect(named <= cluster.blocks.size(), "an address out of bounds");
    Block& owner = named ? cluster.blocks[named - 1] : block;
    expect(owner.live_threads > 0, "the shared memory of a block that has exited");
    return within(owner.shared, address % (1 << kRankShift));
  }
  const size_t local_bytes = launch.program.local_bytes;
  if (space == Space::kLocal) return within({local.data() + lane * local_bytes, local_bytes}, address);
  if (space == Space::kParameter) return within(launch.parameters, address);
  char* first = reinterpret_cast<char*>(address);
  for (const Buffer& buffer : launch.buffers) {
    if (buffer.holds(first, bytes) && (buffer.is_writable || !writes)) return first;
  }
  throw std::runtime_error(writes ? "a write outside the results" : "a read outside the operands");
}

// Lanes that have diverged run in the order of their next instructions, so that they meet again as soon as they can.
bool Warp::run() {
  bool got_further = false;
  for (Lanes waiting = 0; alive & ~waiting;) {
    int at = INT_MAX, meeting = INT_MAX;
    for_each_lane(alive & ~waiting, [&](int lane) { at = std::min(at, next[lane]); });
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
      Lanes needed = instruction.flow == Instruction::kWholeWarp ? kAllLanes : 0;
      if (instruction.flow == Instruction::kNamedLanes) {
        for_each_lane(active, [&](int lane) { needed |= get<Lanes>(instruction.operands.back(), lane); });
      }
      if (active && (needed & alive & ~active || (instruction.is_ready && !instruction.is_ready(*this, active)))) {
        waiting |= lanes;
        break;
      }
      waiting = 0;
      got_further = true;
      ++at;
      if (!active) continue;
      if (instruction.flow == Instruction::kBranch && active == alive) {
        at = instruction.target;
      } else if (instruction.flow == Instruction::kBranch) {
        send(active, instruction.target);
        lanes &= ~active;
        break;
      } else if (instruction.flow == Instruction::kExit) {
        for_each_lane(active, [&](int lane) { expect(bulk_stores[lane].is_empty(), "an exit before a TMA store"); });
        block.live_threads -= std::popcount(active);
        alive &= ~active;
        break;
      } else {
        try {
          instruction.action(*this, active);
        } catch (const std::runtime_error& error) {
          throw std::runtime_error(error.what() + (" in `" + std::string(instruction.text.substr(0, 200)) + "`"));
        }
      }
    }
    send(lanes, at);
  }
  return got_further;
}

namespace {

void start(Warp& warp, unsigned block) {
  const Launch& launch = warp.launch;
  const auto [columns, rows] = launch.grid;
  const struct {
    const char* name;
    unsigned first, step;
  } specials[] = {{"%tid.x", warp.first_thread, 1}, {"%laneid", 0, 1},
                  {"%ntid.x", launch.threads, 0},   {"%cluster_ctarank", warp.rank, 0},
                  {"%nctaid.x", columns, 0},        {"%nctaid.y", rows, 0},
                  {"%ctaid.x", block % columns, 0}, {"%ctaid.y", block / columns, 0}};
  for (const auto& [name, first, step] : specials) {
    const auto found = launch.program.registers.find(name);
    if (found == launch.program.registers.end()) continue;
    for_each_lane(kAllLanes, [&](int lane) { warp.set(found->second, lane, first + lane * step); });
  }
  warp.alive = kAllLanes;
  warp.next.fill(0);
  for (Groups& copies : warp.copies) {
    if (!copies.is_empty()) copies = {};
  }
}

void run(Cluster& cluster, std::deque<Warp>& warps, bool backwards) {
  while (std::ranges::any_of(warps, &Warp::alive)) {
    bool got_further = false;
    for (size_t i = 0; i < warps.size(); ++i) got_further |= warps[backwards ? warps.size() - 1 - i : i].run();
    if (got_further) continue;
    expect(!cluster.in_flight.empty(), "a deadlock");
    for (size_t count = (cluster.in_flight.size() + 3) / 4; count-- > 0; cluster.in_flight.pop_front()) {
      cluster.in_flight.front()();
    }
  }
  expect(cluster.in_flight.empty(), "an exit before a copy has landed");
}

}  // namespace

void run(Launch& launch) {
  const Program& program = launch.program;
  const size_t dynamic_end = launch.dynamic_shared_bytes + program.dynamic_shared_offset;
  const Block fresh{
      .shared = std::vector<char>(launch.dynamic_shared_bytes ? dynamic_end : program.shared_bytes, kPoison),
      .live_threads = launch.threads};
  Cluster cluster{std::vector(launch.cluster_size, fresh)};
  std::deque<Warp> warps;
  for (unsigned rank = 0; rank < launch.cluster_size; ++rank) {
    for (unsigned thread = 0; thread < launch.threads; thread += kLanes) {
      warps.push_back({launch, cluster, cluster.blocks[rank], thread, rank,
                       std::vector<char>(kLanes * program.local_bytes),
                       std::make_unique_for_overwrite<Warp::Register[]>(program.registers.size())});
      for (const auto& [slot, value] : program.constants) warps.back().registers[slot].fill(value);
    }
  }

  // A block may wait for earlier ones. Other kernels run backwards, so that a write past a tile's end stays to be seen.
  const bool waits = std::ranges::any_of(program.instructions, [](auto& in) { return in.words[0] == "nanosleep"; });
  const unsigned clusters = launch.grid[0] * launch.grid[1] / launch.cluster_size;
  for (unsigned turn = 0; turn < clusters; ++turn) {
    const unsigned index = waits ? turn : clusters - 1 - turn;
    std::ranges::fill(cluster.blocks, fresh);
    for (Warp& warp : warps) start(warp, index * launch.cluster_size + warp.rank);
    try {
      run(cluster, warps, index % 2);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(error.what() + (", in block " + std::to_string(index * launch.cluster_size)));
    }
  }
}

}  // namespace simulator
