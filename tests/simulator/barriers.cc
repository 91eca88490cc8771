// The instructions that make warps wait for each other, or for copies.

#include "barriers.h"

#include "decode.h"

namespace simulator {
namespace {

// `bar.sync barrier[, threads]`, or `bar.red.or any, barrier, threads, condition`.
void block_barrier(Instruction& in) {
  const bool reduces = in.has("red");
  in.flow = Instruction::kWholeWarp;
  in.action = [](Warp&, Lanes) {};
  in.is_ready = [=, slots = in.operands](Warp& warp, Lanes lanes) {
    const int lane = std::countr_zero(lanes);
    Block::Barrier& barrier = warp.block.barriers.at(warp.get<unsigned>(slots[reduces], lane));
    if (warp.awaited_generation < 0) {
      warp.awaited_generation = barrier.generation;
      barrier.arrived += std::popcount(lanes);
      if (reduces) for_each_lane(lanes, [&](int lane) { barrier.any |= warp.get<int>(slots[3], lane) & 1; });
    }
    if (barrier.arrived >=
        (slots.size() > 1 ? warp.get<unsigned>(slots[1 + reduces], lane) : warp.block.live_threads)) {
      barrier = {.generation = barrier.generation + 1, .any_when_complete = barrier.any};
    }
    if (warp.awaited_generation == barrier.generation) return false;
    if (reduces) warp.registers[slots[0]].fill(barrier.any_when_complete);
    warp.awaited_generation = -1;
    return true;
  };
}

void cluster_barrier(Instruction& in) {
  if (in.has("aligned")) in.flow = Instruction::kWholeWarp;
  in.action = [arrives = in.has("arrive")](Warp& warp, Lanes lanes) {
    if (!arrives) return;
    Cluster& cluster = warp.cluster;
    for_each_lane(lanes, [&](int lane) { warp.awaited_in_cluster[lane] = cluster.generation; });
    cluster.arrived += std::popcount(lanes);
    if (cluster.arrived == warp.launch.threads * cluster.blocks.size()) cluster.arrived = 0, ++cluster.generation;
  };
  if (in.has("arrive")) return;
  in.is_ready = [](Warp& warp, Lanes lanes) {
    return warp.awaited_in_cluster[std::countr_zero(lanes)] != warp.cluster.generation;
  };
}

void mbarrier(Instruction& in) {
  const std::vector<int> slots = in.operands;
  auto barrier = [=, slot = slots[!in.has("init")], offset = in.offset](Warp& warp, int lane) -> Mbarrier& {
    return Mbarrier::at(warp, warp.get<uint64_t>(slot, lane) + offset);
  };
  if (in.has("init")) {
    in.action = each_lane([=](Warp& warp, int lane) {
      barrier(warp, lane) = {warp.get<int16_t>(slots[1], lane), warp.get<int16_t>(slots[1], lane), 0, 0};
    });
  } else if (in.has("arrive")) {
    in.action = each_lane([=, expects = in.has("expect_tx")](Warp& warp, int lane) {
      barrier(warp, lane).update(1, expects ? warp.get<int>(slots[2], lane) : 0);
    });
  } else if (in.has("test_wait") && in.has("parity")) {
    in.action = each_lane([=](Warp& warp, int lane) {
      warp.set(slots[0], lane, barrier(warp, lane).parity != warp.get<unsigned>(slots[2], lane));
    });
  } else if (in.has("try_wait") && in.has("parity")) {  // It is only ever tried until it succeeds.
    in.action = each_lane([=](Warp& warp, int lane) { warp.set(slots[0], lane, true); });
    in.is_ready = [=](Warp& warp, Lanes lanes) {
      const int lane = std::countr_zero(lanes);
      return barrier(warp, lane).parity != warp.get<unsigned>(slots[2], lane);
    };
  }
}

}  // namespace

Action decode_barrier(Instruction& in) {
  const std::string_view name = in.words[0];
  if (name == "bar" && (in.words[1] == "sync" || in.has("or"))) block_barrier(in);
  if (name == "bar" && in.words[1] == "arrive") {
    in.action = [slots = in.operands](Warp& warp, Lanes lanes) {
      warp.block.barriers.at(warp.get<unsigned>(slots[0], std::countr_zero(lanes))).arrived += std::popcount(lanes);
    };
  }
  if (name == "barrier" && in.has("cluster")) cluster_barrier(in);
  if (name == "mbarrier") mbarrier(in);
  return in.action;
}

}  // namespace simulator
