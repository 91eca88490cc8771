// Brings a shared expert's weights into L2 while the others are being chosen, when memory would have nothing to do.
#pragma once

#include <algorithm>
#include <span>

#include <cutlass/cutlass.h>

#include "kernels/common/types.h"

namespace jax_cutlass {

class Prefetcher {
  static constexpr int kMaxArrays = 6, kLineBytes = 128;
  static constexpr int kMostBytes = 12 << 20;  // Memory delivers about so many before the first product starts.

 public:
  // Takes the arrays in order, as far as `kMostBytes` reach, and cuts each into equal parts.
  Prefetcher(std::span<const Tensor> arrays, int parts) {
    require(arrays.size() <= kMaxArrays, "a launch prefetches at most 6 arrays");
    int64_t left = kMostBytes;
    for (const Tensor& array : arrays) {
      const int bytes = std::min(array.bytes(), left) / 16 * 16;
      if (bytes > 0) arrays_[count_++] = {array.as<char>(), bytes, ceil_div(bytes, parts * kLineBytes) * kLineBytes};
      left -= bytes;
    }
  }

  // One thread calls this for each part.
  CUTLASS_DEVICE void operator()(int part) const {
#if __CUDA_ARCH__ >= 900
    constexpr uint64_t kEvictFirst = 0x12F0000000000000;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < count_; ++i) {
      const Array& array = arrays_[i];
      const int first = part * array.part_bytes, bytes = min(array.part_bytes, array.bytes - first);
      if (bytes <= 0) continue;
      asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(array.data + first),
                   "r"(bytes), "l"(kEvictFirst));
    }
#endif
  }

 private:
  struct Array {
    const char* data;
    int bytes, part_bytes;
  };

  int count_ = 0;
  Array arrays_[kMaxArrays] = {};
};

}  // namespace jax_cutlass
