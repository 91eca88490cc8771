// Finds the scales that a weight has for whole channels. They multiply the accumulators, before the bias is added.
#pragma once

#include "kernels/arch/pdl.cuh"
#include "kernels/common/element.cuh"
#include "kernels/formats/format.h"

namespace jax_cutlass {

// NVFP4's weights reach the tensor cores this much too small: see fp4.cuh.
constexpr float kNvfp4Shortfall = 128;

struct ChannelScales {
  const float* data;
  int length, first_channel;
  float factor;

  ChannelScales() = default;

  // Takes the scales of `w`'s channels from `first_channel` on.
  explicit ChannelScales(const Factor& w, int first_channel = 0)
      : data(w.channel_scales.as<float>()),
        length(w.channel_scales.columns()),
        first_channel(first_channel),
        factor(w.format == Format::kFp4 ? kNvfp4Shortfall : 1) {}

  CUTLASS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // The last scale stands for the channels past it, so that one can serve a whole matrix.
  CUTLASS_DEVICE const float* find(int group, int channel) const {
    return data + int64_t{group} * length + min(first_channel + channel, length - 1);
  }
  template <bool kWaits = false>
  CUTLASS_DEVICE float load(int group, int channel) const {
    return factor * load_operand<kWaits>(find(group, channel));
  }
};

}  // namespace jax_cutlass
