// Compiles the tiled family's tiny tiles once more, with Hopper's instructions, which add four floats atomically.

#include "kernels/tiled/kernels.cuh"

namespace jax_cutlass::tiled {
namespace {

// This is a type of its own, so that its kernels have other names.
template <class Shape>
struct OnHopper : Shape {
  static constexpr bool kAddsFours = true;
};

template <class Element, Order O>
void launch_tiny(Stream stream, const Plan& plan, const ProductParams& params, int blocks) {
  with_shape<W16A16, O>(plan, [&]<class Shape>(Shape) {
    if constexpr (is_tiny(Shape::kTokens) && Shape::kVector == 8) {
      launch_shape<Element, OnHopper<Shape>>(stream, params, blocks);
    }
  });
}

}  // namespace

void launch_tiny_scatter(Stream stream, const Plan& plan, const Product& product, const ProductParams& params,
                         int blocks) {
  with_element(product.element, [&]<class Element>(Element) {
    const auto launcher = product.transpose_w ? launch_tiny<Element, Order::kNK> : launch_tiny<Element, Order::kKN>;
    launcher(stream, plan, params, blocks);
  });
}

}  // namespace jax_cutlass::tiled
