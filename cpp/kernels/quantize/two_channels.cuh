// Holds a unit of two adjacent channels in a thread's registers, as pairs of numbers in their own dtype.
#pragma once

#include "kernels/common/eight.cuh"
#include "kernels/quantize/convert.cuh"

namespace jax_cutlass::convert {

// These are the float32 bits of the largest magnitude above 0, and of that below. NaN is larger than any number.
struct Extent {
  uint32_t above, below;

  CUTLASS_DEVICE uint32_t largest() const { return max(above, below); }
  CUTLASS_DEVICE bool is_finite() const { return largest() < 0x7f800000; }
  CUTLASS_DEVICE Extent with(Extent other) const { return {max(above, other.above), max(below, other.below)}; }
};

template <class Source>
class TwoChannels {
  static constexpr bool kIsWide = std::is_same_v<Source, float>;
  using Two = std::conditional_t<kIsWide, uint2, uint32_t>;

 public:
  // What lies outside the weights is 0.
  CUTLASS_DEVICE TwoChannels(const Weights& p, const Place& at, int channel) {
    p.k_last ? load_along_k(p, at, channel) : load_across(p, at, channel);
  }

  CUTLASS_DEVICE float at(int channel, int i) const { return __uint_as_float(widened(pairs_[i], channel)); }

  // Among floats' bits, the positive ones are the largest as signed integers, and the negative ones as unsigned.
  CUTLASS_DEVICE Extent extent(int channel, int begin = 0, int end = kUnitDepth) const {
    constexpr uint32_t kSigns = kIsWide ? 0x80000000 : 0x80008000;
    uint32_t above = 0, below = kSigns;
    CUTLASS_PRAGMA_UNROLL
    for (int i = begin; i < end; ++i) {
      if constexpr (kIsWide) {
        above = max(int(above), int(widened(pairs_[i], channel))), below = max(below, widened(pairs_[i], channel));
      } else {
        above = __vmaxs2(above, pairs_[i]), below = __vmaxu2(below, pairs_[i]);
      }
    }
    if constexpr (kIsWide) {
      return {above, below & ~kSigns};
    } else {
      return {widened(above, channel), widened(below & ~kSigns, channel)};
    }
  }

 private:
  static CUTLASS_DEVICE uint32_t widened(Two pair, int channel) {
    if constexpr (kIsWide) {
      return channel ? pair.y : pair.x;
    } else {
      return __float_as_uint(channel ? unpack<Source>(pair).y : unpack<Source>(pair).x);
    }
  }

  CUTLASS_DEVICE void load_across(const Weights& p, const Place& at, int channel) {
    const Two* column = static_cast<const Two*>(p.floats) + (int64_t{at.matrix} * p.k * p.pitch + channel) / 2;
    const auto load = [&](unsigned row) { return __ldg(column + uint64_t{row} * unsigned(p.pitch / 2)); };
    if (!p.order && (at.unit + 1) * kUnitDepth <= p.k && (at.panel + 1) * kChannels <= p.n) {
      column += int64_t{at.unit} * kUnitDepth * (p.pitch / 2);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kUnitDepth; ++i) pairs_[i] = load(i);
      return;
    }
    const int own_row = p.own_row(at), rows = channel < p.n ? p.k : 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kUnitDepth; ++i) {
      const int row = __shfl_sync(kAllLanes, own_row, i);
      pairs_[i] = in_range(row, rows) ? load(row) : Two{};
    }
  }

  CUTLASS_DEVICE void load_along_k(const Weights& p, const Place& at, int channel) {
    const int64_t row = int64_t{at.matrix} * p.n + channel;
    const auto* eights = static_cast<const Eight<Source>*>(p.floats) + row * (p.pitch / 8) + at.unit * 4;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kUnitDepth; i += 8) {
      Eight<Source> own[2] = {};
      for (int c : {0, 1}) {
        if (channel + c < p.n && at.unit * kUnitDepth + i < p.k) own[c] = eights[c * (p.pitch / 8) + i / 8];
      }
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) {
        if constexpr (kIsWide) {
          pairs_[i + j] = {own[0].words[j], own[1].words[j]};
        } else {
          pairs_[i + j] = __byte_perm(own[0].words[j / 2], own[1].words[j / 2], j % 2 ? 0x7632 : 0x5410);
        }
      }
    }
  }

  Two pairs_[kUnitDepth];
};

}  // namespace jax_cutlass::convert
