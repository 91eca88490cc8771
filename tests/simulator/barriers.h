// An mbarrier, as the simulator keeps it in its 8 bytes of shared memory.
#pragma once

#include "machine.h"

namespace simulator {

struct Mbarrier {
  static Mbarrier& at(Warp& warp, uint64_t address) {
    return *reinterpret_cast<Mbarrier*>(warp.memory(Space::kShared, address, sizeof(Mbarrier), 0, true));
  }

  // `bytes` is positive when they are expected, and negative when they land.
  void update(int arrivals, int bytes) {
    expect(expected > 0 && pending >= arrivals, "an mbarrier that is not set up, or has too many arrivals");
    pending -= arrivals;
    pending_bytes += bytes;
    if (pending == 0 && pending_bytes == 0) parity ^= 1, pending = expected;
  }

  int16_t expected, pending;
  int32_t pending_bytes : 31;
  uint32_t parity : 1;
};

}  // namespace simulator
