// The recipes say how each kind of `x` and `w` is multiplied. Python's table has the same names.
//
// A family of kernels picks its main loop by a recipe's fields, and never tests a format. So a new recipe is a row
// here, a case in `with_recipe`, its codec, its explicit instantiations and its rows of variants.
#pragma once

#include <type_traits>

#include "kernels/formats/format.h"

namespace cutlass {
struct float_e4m3_t;
}

namespace jax_cutlass {

// The tensor cores multiply one of these types.
enum class MmaInput {
  k16Bit,        // It is the product's own `element`, bfloat16 or float16.
  kFp8,          // Hopper's tensor cores add FP8 with few bits, so those accumulators are promoted to float32 along k.
  kTf32,         // The `element` is float32, and is rounded on its way to them.
  kFp8In16Bits,  // Both factors are rounded as for FP8, but are multiplied as `element`s.
};

// This says where scales that change along k apply. Those of whole channels always multiply the final accumulators.
enum class Scaling {
  kNone,
  kBlocks,  // They multiply the accumulators of each block of 128 along k.
  kGroups,  // The codec reads them beside the packed weights, and they multiply its fragments or their accumulators.
};

struct Recipe {
  int x_bits, w_bits;  // These are the sizes of a value in memory.
  MmaInput mma;
  Scaling scaling;

  constexpr bool is_quantized() const { return mma == MmaInput::kFp8 || scaling != Scaling::kNone; }
  constexpr bool operator==(const Recipe&) const = default;
};

// Rows of variants name these constants. "W4A16" means 4-bit weights against 16-bit activations.
constexpr Recipe kTf32{32, 32, MmaInput::kTf32, Scaling::kNone};
constexpr Recipe kW16A16{16, 16, MmaInput::k16Bit, Scaling::kNone};
constexpr Recipe kW8A16{16, 8, MmaInput::k16Bit, Scaling::kBlocks};
constexpr Recipe kW8A8{8, 8, MmaInput::kFp8, Scaling::kBlocks};
constexpr Recipe kPlainW8A8{8, 8, MmaInput::kFp8, Scaling::kNone};
constexpr Recipe kW4A16{16, 4, MmaInput::k16Bit, Scaling::kGroups};
constexpr Recipe kW12A16{16, 12, MmaInput::k16Bit, Scaling::kGroups};
constexpr Recipe kW4A8{8, 4, MmaInput::kFp8, Scaling::kGroups};
constexpr Recipe kWidenedW4A8{16, 4, MmaInput::kFp8In16Bits, Scaling::kGroups};

// This is the codec of weights that lie in memory as a matrix of numbers. nibbles.cuh states that of packed ones.
struct Unpacked {
  static constexpr bool kNeedsBFloat16 = false;
};
struct Int4;
struct Mxfp4;
struct Nvfp4;
struct Float12;

// An FP4 codec has this twin for a float16 `x` in Hopper's kernels.
template <class Codec>
struct InFloat16;
template <class Codec>
constexpr bool kIsInFloat16 = false;
template <class Codec>
constexpr bool kIsInFloat16<InFloat16<Codec>> = true;
template <class Codec>
concept IsFp4 = std::is_same_v<Codec, Mxfp4> || std::is_same_v<Codec, Nvfp4>;
template <class Codec>
struct Rounded;

// Kernels are templates on a recipe type, which is a recipe with the codec of one weight format.
template <Recipe kFields, class WeightCodec = Unpacked>
struct RecipeType {
  using Codec = WeightCodec;
  template <class Element>
  using Mma = std::conditional_t<kFields.mma == MmaInput::kFp8, cutlass::float_e4m3_t, Element>;

  static constexpr Recipe kRecipe = kFields;
  static constexpr int kXBytes = kFields.x_bits / 8;
  static constexpr int kWords = kFields.mma == MmaInput::kTf32 ? 2 : 1;  // An `element` is so many 16-bit words.
  static constexpr int kPlanes = kFields.w_bits / 4;       // A unit of packed weights has so many planes of words.
  static constexpr bool kIsBFloat16 = kFields == kW12A16;  // No kernel multiplies its weights in float16.
  static constexpr Scaling kScaling = kFields.scaling;
  static constexpr bool kIsQuantized = kFields.is_quantized();
};

struct Tf32 : RecipeType<kTf32> {};
struct W16A16 : RecipeType<kW16A16> {};
struct W8A16 : RecipeType<kW8A16> {};
struct W8A8 : RecipeType<kW8A8> {};
struct PlainW8A8 : RecipeType<kPlainW8A8> {};
template <class Codec>
struct W4A16 : RecipeType<kW4A16, Codec> {};
struct W12A16 : RecipeType<kW12A16, Float12> {};
template <class Codec>
struct W4A8 : RecipeType<kW4A8, Codec> {};
template <class Codec>
struct WidenedW4A8 : RecipeType<kWidenedW4A8, Rounded<Codec>> {};

// Calls `function` with a value of the recipe type that multiplies these factors, or throws if there is none.
template <class Function>
auto with_recipe(const Factor& x, const Factor& w, Function function) {
  using enum Format;
  const auto are = [&](Format of_x, Format of_w) { return x.format == of_x && w.format == of_w; };
  if (are(kFloat, kFloat)) return x.values.dtype == DType::kFloat32 ? function(Tf32{}) : function(W16A16{});
  if (are(kFloat, kFp8)) return function(W8A16{});
  if (are(kFp8, kFp8)) return function(W8A8{});
  if (are(kPlainFp8, kPlainFp8)) return function(PlainW8A8{});
  if (are(kFloat, kInt4)) return function(W4A16<Int4>{});
  if (are(kFloat, kFp4)) return w.group_size == kMxfp4Group ? function(W4A16<Mxfp4>{}) : function(W4A16<Nvfp4>{});
  if (are(kFloat, kCompressed)) return function(W12A16{});
  if (are(kFp8, kInt4)) return function(W4A8<Int4>{});
  if (are(kFp8, kFp4)) return w.group_size == kMxfp4Group ? function(W4A8<Mxfp4>{}) : function(W4A8<Nvfp4>{});
  if (are(kRounded, kInt4)) return function(WidenedW4A8<Int4>{});
  if (are(kRounded, kFp4) && w.group_size == kNvfp4Group) return function(WidenedW4A8<Nvfp4>{});
  throw std::invalid_argument("no kernel multiplies these formats");
}

}  // namespace jax_cutlass
