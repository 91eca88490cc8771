// Runs a grid, one block at a time, and as unkindly as CUDA allows:
//
// - Every access must be aligned and inside an array, and only results may be written.
// - Shared memory starts as NaN. An asynchronous copy turns its target into NaN, and lands only once it is waited for.
// - A warp runs alone until a barrier stops it. Blocks differ in which warp goes first.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <span>

#include "program.h"

namespace simulator {

constexpr int kLanes = 32;
constexpr Lanes kAllLanes = 0xffffffff;
constexpr int kPoison = 0xff;

struct Buffer {
  char* data;
  size_t bytes;
  bool is_writable;

  bool holds(const char* first, size_t count) const { return first >= data && first + count <= data + bytes; }
};

// A generic address has its space in the top byte.
enum class Space : uint64_t { kGlobal, kShared, kLocal, kParameter, kGeneric };
constexpr int kSpaceShift = 56;

struct Launch {
  const Program& program;
  std::array<unsigned, 3> grid;
  unsigned threads;
  size_t dynamic_shared_bytes;
  std::vector<char> parameters;
  std::span<const Buffer> buffers;
};

struct Warp {
  using Register = std::array<uint64_t, kLanes>;

  struct Copy {
    char* target;
    char data[16];
    int bytes, group;
  };

  template <class T>
  T get(int slot, int lane) const {
    T value;
    std::memcpy(&value, &registers[slot][lane], sizeof(T));
    return value;
  }

  // Integers are extended by their sign, as a load into a wider register does.
  template <class T>
  void set(int slot, int lane, T value) {
    uint64_t bits = 0;
    if constexpr (std::is_integral_v<T>) {
      bits = value;
    } else {
      std::memcpy(&bits, &value, sizeof(T));
    }
    registers[slot][lane] = bits;
  }

  // Where an access goes, once it has passed the checks.
  char* memory(Space space, uint64_t address, int bytes, int lane, bool writes);

  // Runs until every lane has exited or is at a barrier.
  void run();

  Launch& launch;
  std::span<char> shared;
  std::vector<char> local;
  std::vector<Register> registers;
  std::array<int, kLanes> next = {};
  Lanes alive = 0;
  std::array<std::deque<Copy>, kLanes> copies = {};
  std::array<int, kLanes> committed = {};
};

// Throws at the first fault.
void run(Launch& launch);

template <class Function>
void for_each_lane(Lanes lanes, Function function) {
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < kLanes; ++lane) function(lane);
  } else {
    for (; lanes; lanes &= lanes - 1) function(std::countr_zero(lanes));
  }
}

}  // namespace simulator
