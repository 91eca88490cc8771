// Holds the arithmetic that epilogues do on one accumulator. Each epilogue keeps its own loads and stores.
#pragma once

#include "kernels/activation.cuh"

namespace jax_cutlass {

// A term that is left out compiles to nothing. For the bias that takes -0, since adding +0 would change a -0.
struct ScalesAndBias {
  float channel_scale = 1, bias = -0.f;
  float row_scale = 1;  // This includes alpha.
};

// An epilogue that gets its terms at different times calls this for each, in the order of the fields.
CUTLASS_DEVICE float scale_and_bias(float accumulator, ScalesAndBias terms) {
  return terms.row_scale * (accumulator * terms.channel_scale + terms.bias);
}

// This form is for rows that have no scale.
CUTLASS_DEVICE float scale_and_bias(float accumulator, float channel_scale, float bias) {
  return fmaf(accumulator, channel_scale, bias);
}

// This is the backward pass of `row_scale * activation(gate, up)` at one element. These are functions so that each
// epilogue orders the multiplications as its registers allow.
struct ActivationBackward {
  Activated at;
  float d_output, row_scale, d_activation;

  CUTLASS_DEVICE float d_gate() const { return d_activation * at.gate_slope; }
  CUTLASS_DEVICE float d_up() const { return d_activation * at.up_slope; }
  CUTLASS_DEVICE float d_row_scale() const { return d_output * at.value; }  // An epilogue sums this over the row.
  CUTLASS_DEVICE float output() const { return row_scale * at.value; }      // The weight gradient needs it again.
};

CUTLASS_DEVICE ActivationBackward activation_backward(Activated at, float accumulator, float row_scale) {
  return {at, accumulator, row_scale, row_scale * accumulator};
}

}  // namespace jax_cutlass
