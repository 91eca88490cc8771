// The activation functions and their derivatives.
#pragma once

#include "kernels/arch/ptx.cuh"
#include "kernels/common/element.cuh"
#include "kernels/product.h"

namespace jax_cutlass {

// Every activation is `x * gate(x)`. SiLU's and GELU's gates are both `(1 + tanh(linear * x + cubic * x^3)) / 2`, so
// one instruction sequence with run-time coefficients serves them, and costs one special-function operation.
struct ActivationFunction {
  float linear = 0, cubic = 0;
  bool is_relu = false;

  ActivationFunction() = default;
  ActivationFunction(const Activation& activation)
      : linear(activation.function == "gelu" ? 0.7978845608f : 0.5f),
        cubic(activation.function == "gelu" ? 0.7978845608f * 0.044715f : 0.f),
        is_relu(activation.function == "relu") {
    require(is_relu || cubic || activation.function == "silu", "the kernels lack this activation");
  }

  CUTLASS_DEVICE float operator()(float x) const { return x * gate(x); }

  // The value in `.x` and the derivative in `.y`.
  CUTLASS_DEVICE float2 with_derivative(float x) const {
    float open = gate(x);
    float inner_slope = fmaf(6 * cubic, x * x, 2 * linear);
    return {x * open, fmaf(x * open * (1 - open), inner_slope, open)};
  }

 private:
  CUTLASS_DEVICE float gate(float x) const {
    float smooth = fmaf(0.5f, ptx::tanh(x * fmaf(cubic, x * x, linear)), 0.5f);
    return is_relu ? float(x > 0) : smooth;
  }
};

}  // namespace jax_cutlass
