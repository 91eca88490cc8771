// The activations and their derivatives. jax_cutlass/_activations.py has the same functions, under the same names.
//
// Each activation is a struct whose call takes the gate half and the up half, which is 1 if it is not gated. The
// compiler drops whatever part of the result an epilogue leaves unused.
#pragma once

#include <algorithm>

#include "kernels/arch/ptx.cuh"
#include "kernels/common/element.cuh"
#include "kernels/product.h"

namespace jax_cutlass {

struct Activated {
  float value, gate_slope, up_slope;
};

// `x * (1 + tanh(linear * x + cubic * x^3)) / 2` is SiLU or GELU, for one special-function operation.
struct Smooth {
  float linear, cubic;

  CUTLASS_DEVICE Activated operator()(float x, float up) const {
    const float open = fmaf(0.5f, ptx::tanh(x * fmaf(cubic, x * x, linear)), 0.5f);
    const float slope = fmaf(x * open * (1 - open), fmaf(6 * cubic, x * x, 2 * linear), open);
    return {x * open * up, slope * up, x * open};
  }
};

struct Relu {
  CUTLASS_DEVICE Activated operator()(float x, float up) const {
    const float positive = ptx::max_or_nan(x, 0);
    return {positive * up, x > 0 ? up : 0.f, positive};
  }
};

struct SquaredRelu {
  CUTLASS_DEVICE Activated operator()(float x, float up) const {
    const float positive = ptx::max_or_nan(x, 0);
    return {positive * positive * up, 2 * positive * up, positive * positive};
  }
};

struct ClampedSilu {
  float limit, alpha, up_offset;

  CUTLASS_DEVICE Activated operator()(float gate, float up) const {
    const float x = ptx::min_or_nan(gate, limit), open = fmaf(0.5f, ptx::tanh(0.5f * alpha * x), 0.5f);
    const float factor = ptx::max_or_nan(ptx::min_or_nan(up, limit), -limit) + up_offset;
    const float slope = fmaf(x * open * (1 - open), alpha, open);
    return {x * open * factor, slope * factor * clamp_slope(gate), x * open * clamp_slope(fabsf(up))};
  }

 private:
  // The clamp's slope is 1 below the limit and 0 above it. A stored pre-activation is often rounded onto the limit,
  // where JAX gives a half.
  CUTLASS_DEVICE float clamp_slope(float x) const { return __saturatef(fmaf(limit - x, 0x1p100f, 0.5f)); }
};

// This holds the activation that a call names, which kernels dispatch on at run time.
class ActivationFunction {
  enum class Kind { kSmooth, kRelu, kSquaredRelu, kClampedSilu };

 public:
  ActivationFunction() = default;
  ActivationFunction(const Activation& activation) {
    const std::string_view name = activation.function;
    std::ranges::copy(activation.parameters, parameters_);
    if (name == "silu" || name == "gelu") {
      parameters_[0] = name == "gelu" ? 0.7978845608f : 0.5f;
      parameters_[1] = name == "gelu" ? 0.7978845608f * 0.044715f : 0.f;
    } else if (name == "relu") {
      kind_ = Kind::kRelu;
    } else if (name == "relu2") {
      kind_ = Kind::kSquaredRelu;
    } else {
      require(name == "clamped silu", "the kernels lack this activation. If a later jax_cutlass exported it, upgrade");
      kind_ = Kind::kClampedSilu;
    }
  }

  // Calls `use` with the function. An epilogue does this for many values at once, so that no function pays for another.
  template <class Use>
  CUTLASS_DEVICE void visit(Use use) const {
    if (kind_ == Kind::kSmooth) {
      use(Smooth{parameters_[0], parameters_[1]});
    } else if (kind_ == Kind::kClampedSilu) {
      use(ClampedSilu{parameters_[0], parameters_[1], parameters_[2]});
    } else if (kind_ == Kind::kRelu) {
      use(Relu{});
    } else {
      use(SquaredRelu{});
    }
  }

  // Replaces `gates` with the activation. `up(i)` gives the up half.
  template <int kCount, class Up>
  CUTLASS_DEVICE void apply(float (&gates)[kCount], Up up) const {
    visit([&](auto function) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) gates[i] = function(gates[i], up(i)).value;
    });
  }

  // Activates two runs of accumulators, which are a gate and its up half if they are `gated`, and otherwise two gates.
  template <int kCount>
  CUTLASS_DEVICE void apply(float (&first)[kCount], float (&second)[kCount], bool gated) const {
    if (gated) return apply(first, [&](int i) { return second[i]; });
    apply(first, [](int) { return 1.f; });
    apply(second, [](int) { return 1.f; });
  }

 private:
  Kind kind_ = Kind::kSmooth;
  float parameters_[Activation::kMaxParameters] = {};
};

}  // namespace jax_cutlass
