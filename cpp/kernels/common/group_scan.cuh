// Turns `group_sizes`, which is unchecked device data, into row ranges that lie inside the arrays.
#pragma once

#include "kernels/common/element.cuh"

namespace jax_cutlass {

struct Groups {
  const int* sizes;
  const int* offset;  // This points to the entry of `sizes` that is local group 0, or is null for 0.
  int num_sizes;
  int num_local;  // So many groups have weights on this device.
  int rows;       // Groups are cut off at this number of work rows.

  // Returns the groups of a `Product`, a `WeightGradient` or a `ColumnSums`.
  template <class Problem>
  static Groups of(const Problem& problem) {
    return {.sizes = problem.group_sizes.template as<int>(),
            .offset = problem.group_offset.template as<int>(),
            .num_sizes = int(problem.group_sizes.size()),
            .num_local = problem.num_groups(),
            .rows = problem.work_rows()};
  }

  // A size is never negative, and no more than all the rows. The entry after the last takes the rows that are left.
  CUTLASS_DEVICE int size_of(int entry) const { return entry < num_sizes ? min(max(sizes[entry], 0), rows) : rows; }

  // Returns an entry's local group, or -1 if its rows are in no group. `first` is the value of `offset`.
  CUTLASS_DEVICE int group_of(int entry, int first) const {
    const int64_t group = int64_t(entry) - first;
    return entry < num_sizes && group >= 0 && group < num_local ? group : -1;
  }
};

// Returns the sum of `value` over this lane and those below it, or `limit` if that is less. Both are below 2^31.
CUTLASS_DEVICE unsigned saturating_prefix_sum(unsigned value, unsigned limit) {
  const int lane = threadIdx.x % 32;
  CUTLASS_PRAGMA_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    unsigned below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value = min(value + below, limit);
  }
  return value;
}

// A scan is a window of 32 entries of `sizes`, one to each lane of a warp, which only moves forward. One more entry
// follows the last and holds the rows that are left, so that every row is in exactly one entry.
struct GroupScan {
  int first_entry = -32;
  int begin = 0, end = 0;  // These bound the rows of this lane's entry.

  CUTLASS_DEVICE bool at_last_window(const Groups& groups) const { return first_entry + 32 > groups.num_sizes; }

  CUTLASS_DEVICE void advance(const Groups& groups) {
    const int lane = threadIdx.x % 32;
    const unsigned start = __shfl_sync(kAllLanes, end, 31);
    first_entry += 32;
    const int size = groups.size_of(first_entry + lane);
    end = min(start + saturating_prefix_sum(size, groups.rows), unsigned(groups.rows));
    const int below = __shfl_up_sync(kAllLanes, end, 1);
    begin = lane == 0 ? start : below;
  }

  CUTLASS_DEVICE int local_group(const Groups& groups, int offset) const {
    return groups.group_of(first_entry + threadIdx.x % 32, offset);
  }
};

}  // namespace jax_cutlass
