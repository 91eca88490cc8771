// Runs a grid, one cluster at a time, and as unkindly as CUDA allows:
//
// - Every access must be aligned and inside an array, and only results may be written.
// - Shared memory starts as NaN. An asynchronous copy turns its target into NaN, and lands only once it is waited for.
// - A warp runs alone until it must wait. Clusters differ in which warp goes first.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <stdexcept>

#include "program.h"

namespace simulator {

constexpr int kLanes = 32;
constexpr Lanes kAllLanes = 0xffffffff;
constexpr int kPoison = 0xff;

inline void expect(bool condition, const char* fault) {
  if (!condition) throw std::runtime_error(fault);
}

struct Buffer {
  char* data;
  size_t bytes;
  bool is_writable;

  bool holds(const char* first, size_t count) const { return first >= data && first + count <= data + bytes; }
};

// A generic address has its space in the top byte. A shared one has 0 above `kRankShift`, or a block's rank plus 1.
enum class Space : uint64_t { kGlobal, kShared, kLocal, kParameter, kGeneric };
constexpr int kSpaceShift = 56, kRankShift = 24;

constexpr uint64_t in_block(uint64_t address, unsigned rank) {
  return (address & ~(uint64_t{0xff} << kRankShift)) | (rank + 1) << kRankShift;
}

struct Launch {
  const Program& program;
  std::array<unsigned, 2> grid;
  unsigned threads, cluster_size;
  size_t dynamic_shared_bytes;
  std::vector<char> parameters;
  std::span<const Buffer> buffers;
  bool has_released = false;  // Whether a block let the next kernel start early
};

struct Block {
  struct Barrier {
    unsigned arrived, generation;
    bool any, any_when_complete;  // Of the arrivals' conditions
  };

  std::vector<char> shared;
  std::array<Barrier, 16> barriers;
  unsigned live_threads;
};

using Task = std::function<void()>;

struct Cluster {
  std::vector<Block> blocks;
  unsigned arrived, generation;  // Of the cluster's own barrier
  std::deque<Task> in_flight;    // Each is done only when no warp can go on without it.
};

// Work that a thread starts, commits in groups, and later waits for.
class Groups {
 public:
  void add(Task finish) { tasks_.push_back({std::move(finish), committed_}); }
  void commit() { ++committed_; }
  bool is_empty() const { return tasks_.empty(); }

  // Finishes all but the last `pending` committed groups. With -1, it finishes everything.
  void wait(int pending) {
    for (; !tasks_.empty() && tasks_.front().second < committed_ - pending; tasks_.pop_front()) tasks_.front().first();
  }

 private:
  std::deque<std::pair<Task, int>> tasks_;
  int committed_ = 0;
};

struct Warp {
  using Register = std::array<uint64_t, kLanes>;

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

  // Where an access goes, once it has passed the checks. By default it must be aligned to its size.
  char* memory(Space space, uint64_t address, int bytes, int lane, bool writes, int alignment = 0);

  // Runs until every lane has exited or must wait, and tells whether any got further.
  bool run();

  Launch& launch;
  Cluster& cluster;
  Block& block;
  unsigned first_thread, rank;
  std::vector<char> local;
  std::unique_ptr<Register[]> registers;
  std::array<int, kLanes> next = {};
  Lanes alive = 0;
  std::array<Groups, kLanes> copies = {}, bulk_stores = {};
  Groups products = {};
  int64_t awaited_generation = -1;  // Of the block's barrier at which this warp has arrived
  std::array<unsigned, kLanes> awaited_in_cluster = {};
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
