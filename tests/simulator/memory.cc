// Loads, stores, atomics and asynchronous copies.

#include <algorithm>
#include <utility>

#include "barriers.h"
#include "decode.h"

namespace simulator {
namespace {

Space space_of(const Instruction& in) {
  if (in.has("shared") || in.has("shared::cta") || in.has("shared::cluster")) return Space::kShared;
  if (in.has("local")) return Space::kLocal;
  if (in.has("param")) return Space::kParameter;
  return in.has("global") ? Space::kGlobal : Space::kGeneric;
}

template <class T>
Action load_or_store(const Instruction& in) {
  const bool stores = in.words[0] == "st";
  const int count = in.operands.size() - 1;
  return [=, slots = in.operands, offset = in.offset, space = space_of(in)](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](int lane) {
      const uint64_t address = warp.get<uint64_t>(stores ? slots.front() : slots.back(), lane) + offset;
      T* values = reinterpret_cast<T*>(warp.memory(space, address, count * sizeof(T), lane, stores));
      for (int i = 0; i < count; ++i) {
        if (stores) values[i] = warp.get<T>(slots[1 + i], lane);
        if (!stores) warp.set(slots[i], lane, values[i]);
      }
    });
  };
}

// `atom` has a result before its address, and `red` may have several values after it.
template <class T, class Function>
Action atomic(const Instruction& in, Function function) {
  const int returns = in.words[0] == "atom", count = in.operands.size() - 1 - returns;
  return each_lane([=, slots = in.operands, offset = in.offset, space = space_of(in)](Warp& warp, int lane) {
    const uint64_t address = warp.get<uint64_t>(slots[returns], lane) + offset;
    T* values = reinterpret_cast<T*>(warp.memory(space, address, count * sizeof(T), lane, true));
    for (int i = 0; i < count; ++i) {
      const T old = std::exchange(values[i], function(values[i], warp.get<T>(slots[returns + 1 + i], lane)));
      if (returns) warp.set(slots[0], lane, old);
    }
  });
}

// The operands are the target, the source, the size, and how much of that is read rather than filled with zeros.
Action start_copy(const Instruction& in) {
  return each_lane([slots = in.operands, to = in.first_offset, from = in.offset](Warp& warp, int lane) {
    const int bytes = warp.get<int>(slots[2], lane), read = warp.get<int>(slots.at(3), lane);
    char* target = warp.memory(Space::kShared, warp.get<uint64_t>(slots[0], lane) + to, bytes, lane, true);
    const uint64_t address = warp.get<uint64_t>(slots[1], lane) + from;
    const char* source = read ? warp.memory(Space::kGlobal, address, bytes, lane, false) : nullptr;
    std::memset(target, kPoison, bytes);
    warp.copies[lane].add([=] { std::fill(std::copy_n(source, read, target), target + bytes, 0); });
  });
}

Action arrive_after_copies(const Instruction& in) {
  return each_lane([slot = in.operands[0]](Warp& warp, int lane) {
    const auto copies = std::make_shared<Groups>(std::exchange(warp.copies[lane], {}));
    warp.cluster.in_flight.push_back([=, &warp, barrier = warp.get<uint32_t>(slot, lane)] {
      copies->wait(-1);
      Mbarrier::at(warp, barrier).update(1, 0);
    });
  });
}

// The operands are the target, four words and a barrier.
Action store_and_signal(const Instruction& in) {
  return each_lane([slots = in.operands](Warp& warp, int lane) {
    char* target = warp.memory(Space::kShared, warp.get<uint64_t>(slots[0], lane), 16, lane, true);
    std::array<uint32_t, 4> words;
    for (int i = 0; i < 4; ++i) words[i] = warp.get<uint32_t>(slots[1 + i], lane);
    std::memset(target, kPoison, 16);
    warp.cluster.in_flight.push_back([=, &warp, barrier = warp.get<uint32_t>(slots.at(5), lane)] {
      std::memcpy(target, &words, 16);
      Mbarrier::at(warp, barrier).update(0, -16);
    });
  });
}

}  // namespace

Action decode_memory(const Instruction& in) {
  const std::string_view name = in.words[0], type = in.words.back();
  if (name == "st" && in.has("async")) return store_and_signal(in);
  if (name == "ld" || name == "st") return with_integer(type, [&]<class T>(T) { return load_or_store<T>(in); });
  if (name == "atom" || name == "red") {
    if (in.has("add")) return type == "f32" ? atomic<float>(in, std::plus()) : atomic<uint32_t>(in, std::plus());
    if (in.has("max") && type == "u32") return atomic<uint32_t>(in, std::ranges::max);
  }
  if (name == "cvta") {
    const uint64_t window = uint64_t(space_of(in)) << kSpaceShift;
    return lanewise<uint64_t>(in, [by = in.has("to") ? -window : window](uint64_t address) { return address + by; });
  }
  if (name == "mapa") return lanewise<uint64_t, unsigned>(in, in_block);
  if (name != "cp") return {};
  if (in.has("mbarrier")) return in.has("noinc") ? arrive_after_copies(in) : nullptr;
  return in.has("global") ? start_copy(in) : commit_or_wait(in, &Warp::copies);
}

}  // namespace simulator
