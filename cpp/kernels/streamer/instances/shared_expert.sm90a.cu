// `takes_shared_expert` in jax_cutlass/_cuda/plans/streamer.py names the same kernels.

#include "kernels/formats/int4.cuh"
#include "kernels/streamer/launch.cuh"
#include "kernels/streamer/wgmma/launch.cuh"

namespace jax_cutlass::streamer {
namespace {

bool has_tile(const Plan& plan, const auto& variant) {
  return variant.tokens == plan.tokens && variant.channels == plan.channels && variant.depth == plan.depth;
}

bool try_mma(Stream stream, const Plan& plan, const Product& product, const ParamsWithShared& params) {
  bool found = false;
  for_each_variant<kVariants>([&]<Variant V>() {
    if constexpr (V.recipe == W16A16::kRecipe && V.tokens == 16) {
      if (!has_tile(plan, V) || V.order() != order_of(product)) return;
      launch_variant<BFloat16, WithShared<Shape<V, W16A16>>>(stream, params, params.tile_blocks);
      found = true;
    }
  });
  return found;
}

template <class R>
bool try_wgmma(Stream stream, const Plan& plan, const Product& product, const ParamsWithShared& params) {
  bool found = false;
  for_each_variant<kWgmmaVariants>([&]<WgmmaVariant V>() {
    constexpr bool kIsShort = V.tokens == 16 || (std::is_same_v<R, W8A8> && V.tokens == 32 && V.channels == 64);
    if constexpr (V.recipe == R::kRecipe && kIsShort) {
      if (!has_tile(plan, V)) return;
      launch_wgmma_variant<BFloat16, WithShared<WgmmaShape<V, R>>>(stream, plan, product, params);
      found = true;
    }
  });
  return found;
}

}  // namespace

void launch_with_shared(Stream stream, const Plan& plan, const Product& product, const ParamsWithShared& params) {
  require_wgmma(stream);
  require(product.element == DType::kBFloat16 && has_aligned_rows(product, params) && !params.may_miss_rows,
          "a shared expert needs aligned rows of bfloat16, and none to fill");
  bool found = false;
  with_recipe(product, [&]<class R>(R) {
    if constexpr (std::is_same_v<R, W16A16>) {
      found = !plan.wgmma && !params.partials && try_mma(stream, plan, product, params);
    } else if constexpr (std::is_same_v<R, W8A8> || std::is_same_v<R, W4A16<Int4>>) {
      found = plan.wgmma && try_wgmma<R>(stream, plan, product, params);
    }
  });
  require(found, "the streamer has no variant with this tile that takes a shared expert");
}

}  // namespace jax_cutlass::streamer
