// Holds what the 4-bit formats share: how their scales are read, and the interface of their codecs.
#pragma once

#include <concepts>
#include <cute/container/array.hpp>

#include "kernels/common/element.cuh"
#include "kernels/formats/format.h"

namespace jax_cutlass {

// This says how to read a 4-bit weight's scales and zero points without a branch. NVFP4's two scales for a unit count
// as one.
struct NibbleScales {
  int bytes;              // One scale has so many.
  uint32_t selectors[2];  // These byte selectors move a lane's two float scales to the top of a word each.
  bool is_float16, has_zero_points;
  uint32_t units_per_group, reciprocal;

  NibbleScales() = default;
  explicit NibbleScales(const Factor& w)
      : bytes(w.scale_bytes()),
        selectors{bytes == 4 ? 0x3210u : 0x1044u, bytes == 4 ? 0x3210u : 0x3244u},
        is_float16(w.scales.dtype == DType::kFloat16),
        has_zero_points(w.zero_points && !w.overflow()),
        units_per_group(ceil_div(w.group_size, kUnitDepth)),
        reciprocal(ceil_div(1u << 31, units_per_group)) {}

  // Returns how many scales a strip has.
  int64_t count(const Tensor& scales) const { return scales.columns() * size_of(scales.dtype) / bytes; }

  // Divides by `units_per_group` through its reciprocal. The estimate is exact or one too large.
  CUTLASS_DEVICE int group_of(uint32_t unit) const {
    const uint32_t estimate = __umulhi(2 * unit, reciprocal);
    return estimate - (estimate * units_per_group > unit);
  }

  // Returns where this lane's two channels are among a unit's 16.
  static CUTLASS_DEVICE int own_pair() { return threadIdx.x % 32 / 4 * 2; }
};

// A codec turns a word of eight packed weights into registers of an MMA fragment. A lane has eight registers of each
// unit. Register `i` comes from its word `i / 4`, and belongs to its channel `i % 2`.
template <class Codec, class Mma>
concept NibbleCodec =
    requires(const NibbleScales& format, const void* own_scales, const void* zero_points, uint32_t word, int i) {
      // A group gives exact values that are not yet scaled, and the scales that then multiply their accumulators.
      {
        typename Codec::template Group<Mma>(format, own_scales, zero_points).centred(word, i)
      } -> std::same_as<Pair<Mma>>;
      { typename Codec::template Group<Mma>(format, own_scales, zero_points).scales } -> std::convertible_to<float2>;

      // A scaler gives scaled weights. The plain one takes fewer instructions, but only the common kind of scales.
      { typename Codec::template Scaler<Mma>(format, own_scales, zero_points)(word, i) };
      { typename Codec::template PlainScaler<Mma>(own_scales)(word, i) };

      bool{Codec::kUnitIsGroup};       // Every unit has scales of its own, and no zero points.
      bool{Codec::kNeedsBFloat16};     // The scalers need bfloat16, since scaled weights may be out of float16's range.
      int{Codec::kMostScaleBytes};     // This is the size of the widest scale,
      int{Codec::kPlainScaleBytes};    // and this is the size of a common one.
      uint32_t{Codec::kUncommonBits};  // Any of these bits in a word of scales rules out the plain scaler.
    };

// These are a lane's two words in each plane of a unit. `own` points to those of the first plane.
template <int kPlanes>
using UnitWords = cute::array<uint2, kPlanes>;

template <int kPlanes>
CUTLASS_DEVICE UnitWords<kPlanes> read_unit(const void* own) {
  UnitWords<kPlanes> words;
  CUTLASS_PRAGMA_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) words[plane] = static_cast<const uint2*>(own)[plane * 32];
  return words;
}

// A block codec has one kind of scales, for each `kBlockUnits` units. Its `Block`'s `decode` takes all a unit's words,
// and gives all its registers.
template <class Codec>
concept BlockCodec = requires {
  int{Codec::kBlockUnits};
  typename Codec::Block;
};

// So many units share their scales, if the codec says. Otherwise this is 0, and `NibbleScales` does.
template <class Codec>
constexpr int kFixedGroupUnits = Codec::kUnitIsGroup;
template <BlockCodec Codec>
constexpr int kFixedGroupUnits<Codec> = Codec::kBlockUnits;

// This has the corrections of one matrix that its blocks' headers cannot hold.
struct OverflowList {
  const uint32_t* corrections;
  uint32_t length;
};

// These are the lists of a product's weights, and of their up halves.
struct OverflowLists {
  OverflowList first[2];

  OverflowLists() = default;
  OverflowLists(const Factor& w, const Factor& up) : first{first_of(w), first_of(up)} {}

  CUTLASS_DEVICE OverflowList of(bool is_up, int group) const {
    const OverflowList& list = first[is_up];
    return {list.corrections + uint64_t{list.length} * uint32_t(group), list.length};
  }

 private:
  static OverflowList first_of(const Factor& w) {
    return {w.overflow().as<uint32_t>(), uint32_t(w.overflow().columns())};
  }
};

// Returns the low or the high number of `pair`, twice. An instruction that takes the result does this for nothing.
template <class Two>
CUTLASS_DEVICE Two twice(Two pair, int half) {
  return half ? Two{pair.y, pair.y} : Two{pair.x, pair.x};
}

}  // namespace jax_cutlass
