// Defines what the tiled kernels are told about a call.
#pragma once

#include "kernels/tiled/schedule.cuh"
#include "kernels/tiled/tiled.h"

namespace jax_cutlass::tiled {

// With these, the accumulators are the gradient of the activation of `pre`, and `out` takes that activation, scaled.
struct Derivative {
  FloatArray d_pre;
  float* row_dots;  // [strips, rows]
  bool gated;
};

struct ProductParams : Params {
  Edges edges;
  int strips;
  const void* second_w;  // These weights multiply a second `k` columns of x, unless this is null.
  uint8_t* written;      // This marks the rows that a unique scatter reaches.
  Derivative derivative;
};

// This is a factor of a sum of outer products. Work row `i` is its row `index[i]`, or `i`.
struct OuterFactor {
  const void* data;
  const int* index;
  int rows, columns, pitch;
};

// `out = alpha * a.T @ b + beta * c`
struct OuterProduct {
  OuterFactor a, b;
  const float* alpha;
  FloatArray out;
  float* c;  // This may be null, or the same memory as `out`.
  const float* beta;
};

struct GradientParams {
  OuterProduct product;  // Its `out` has a matrix for each group.
  Edges edges;
  int row_tiles, strips;
};

// Finds the variant's kernel and launches it. Files in instances/ instantiate these.
template <class Element, class R, Order O, bool kNativeFp8>
void launch_product(Stream stream, const Plan& plan, const ProductParams& params, int blocks);
template <class Element>
void launch_gradient(Stream stream, const Plan& plan, const GradientParams& params, int blocks);

}  // namespace jax_cutlass::tiled
