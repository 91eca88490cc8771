// Loads, stores, atomics and asynchronous copies.

#include <algorithm>
#include <utility>

#include "decode.h"

namespace simulator {
namespace {

Space space_of(const Instruction& in) {
  if (in.has("shared")) return Space::kShared;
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

template <class T, class Function>
Action atomic(const Instruction& in, Function function) {
  return [=, slots = in.operands, offset = in.offset, space = space_of(in)](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](int lane) {
      const uint64_t address = warp.get<uint64_t>(slots.end()[-2], lane) + offset;
      T& value = *reinterpret_cast<T*>(warp.memory(space, address, sizeof(T), lane, true));
      const T old = std::exchange(value, function(value, warp.get<T>(slots.back(), lane)));
      if (slots.size() == 3) warp.set(slots[0], lane, old);
    });
  };
}

// The operands are the target, the source, the size, and how much of that is read rather than filled with zeros.
Action start_copy(const Instruction& in) {
  return [slots = in.operands, to = in.first_offset, from = in.offset](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](int lane) {
      const int bytes = warp.get<int>(slots[2], lane), read = warp.get<int>(slots.at(3), lane);
      Warp::Copy copy{.target = warp.memory(Space::kShared, warp.get<uint64_t>(slots[0], lane) + to, bytes, lane, true),
                      .bytes = bytes,
                      .group = warp.committed[lane]};
      const uint64_t source = warp.get<uint64_t>(slots[1], lane) + from;
      if (read) std::memcpy(copy.data, warp.memory(Space::kGlobal, source, bytes, lane, false), read);
      std::memset(copy.target, kPoison, bytes);
      warp.copies[lane].push_back(copy);
    });
  };
}

Action wait_for_copies(const Instruction& in) {
  return [slots = in.operands](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](int lane) {
      const int landed = slots.empty() ? ++warp.committed[lane] : warp.committed[lane] - warp.get<int>(slots[0], lane);
      for (auto& copies = warp.copies[lane]; !copies.empty() && copies.front().group < landed; copies.pop_front()) {
        std::memcpy(copies.front().target, copies.front().data, copies.front().bytes);
      }
    });
  };
}

}  // namespace

Action decode_memory(const Instruction& in) {
  const std::string_view name = in.words[0], type = in.words.back();
  if (name == "ld" || name == "st") return with_integer(type, [&]<class T>(T) { return load_or_store<T>(in); });
  if (name == "atom" || name == "red") {
    if (in.has("add") && type == "f32") return atomic<float>(in, std::plus());
    if (in.has("max") && type == "u32") return atomic<uint32_t>(in, std::ranges::max);
  }
  if (name == "cvta") {
    const uint64_t window = uint64_t(space_of(in)) << kSpaceShift;
    return lanewise<uint64_t>(in, [by = in.has("to") ? -window : window](uint64_t address) { return address + by; });
  }
  if (name == "createpolicy" || name == "prefetch") return [](Warp&, Lanes) {};
  if (name != "cp") return {};
  if (in.has("wait_group") || in.has("wait_all")) return wait_for_copies(in);
  if (!in.has("commit_group")) return start_copy(in);
  return [](Warp& warp, Lanes lanes) { for_each_lane(lanes, [&](int lane) { ++warp.committed[lane]; }); };
}

}  // namespace simulator
