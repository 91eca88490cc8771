// Names the 16-bit element types, and converts between them and float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "kernels/common/types.h"

namespace jax_cutlass {

using BFloat16 = cutlass::bfloat16_t;
using Float16 = cutlass::half_t;

constexpr unsigned kAllLanes = 0xffffffff;

// Calls `function` with a value of the element type that `dtype` names.
template <bool kNeedsBFloat16 = false, class Function>
void with_element(DType dtype, Function function) {
  require(dtype == DType::kBFloat16 || dtype == DType::kFloat16, "operands must be bfloat16 or float16");
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  require(!kNeedsBFloat16, "this kernel takes these weights only against bfloat16");
  if constexpr (!kNeedsBFloat16) function(Float16{});
}

// Does what `with_element` does, for a kernel that takes float32 too.
template <class Function>
void with_float(DType dtype, Function function) {
  dtype == DType::kFloat32 ? function(float{}) : with_element(dtype, function);
}

// Calls `function` with a value of the element type that the recipe type `R` takes.
template <class R, class Function>
void with_element_of(DType dtype, Function function) {
  if constexpr (R::kWords == 2) {
    function(float{});
  } else {
    with_element<R::kIsBFloat16>(dtype, function);
  }
}

// Rounds two numbers into one word, `low` at the lower address.
template <class Element>
CUTLASS_DEVICE uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<uint32_t&>(pair);
  } else {
    __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t&>(pair);
  }
}

template <class Element>
CUTLASS_DEVICE float2 unpack(uint32_t word) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<__half2&>(word));
  }
}

template <class Element>
using Pair = std::conditional_t<std::is_same_v<Element, BFloat16>, __nv_bfloat162, __half2>;

template <class Element>
CUTLASS_DEVICE Pair<Element> as_pair(uint32_t word) {
  return reinterpret_cast<Pair<Element>&>(word);
}

template <class Two>
CUTLASS_DEVICE uint32_t as_word(Two pair) {
  return reinterpret_cast<uint32_t&>(pair);
}

// This is an optional array whose elements are float32 or the kernel's element type, as the call decides.
struct FloatArray {
  void* data = nullptr;
  bool is_float32 = false;

  FloatArray() = default;
  FloatArray(const Tensor& tensor) : data(tensor.data), is_float32(tensor.dtype == DType::kFloat32) {}

  CUTLASS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  CUTLASS_DEVICE bool is_wide() const {
    return std::is_same_v<Element, float> || is_float32;
  }

  template <class Element>
  CUTLASS_DEVICE float load(int64_t index) const {
    return is_wide<Element>() ? static_cast<const float*>(data)[index]
                              : float(static_cast<const Element*>(data)[index]);
  }

  template <class Element>
  CUTLASS_DEVICE void store(int64_t index, float value) const {
    if (is_wide<Element>()) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<Element*>(data)[index] = Element(value);
    }
  }

  // The vector accesses need an `index` that is a multiple of their length.
  template <class Element>
  CUTLASS_DEVICE float4 load4(int64_t index) const {
    if (is_wide<Element>()) return *reinterpret_cast<const float4*>(static_cast<const float*>(data) + index);
    uint2 words = *reinterpret_cast<const uint2*>(static_cast<const Element*>(data) + index);
    float2 low = unpack<Element>(words.x), high = unpack<Element>(words.y);
    return {low.x, low.y, high.x, high.y};
  }

  template <class Element>
  CUTLASS_DEVICE void store4(int64_t index, float4 values) const {
    if (is_wide<Element>()) {
      *reinterpret_cast<float4*>(static_cast<float*>(data) + index) = values;
    } else {
      *reinterpret_cast<uint2*>(static_cast<Element*>(data) + index) = {pack<Element>(values.x, values.y),
                                                                        pack<Element>(values.z, values.w)};
    }
  }
};

// Returns `a * x + y`.
CUTLASS_DEVICE float4 axpy(float a, float4 x, float4 y) {
  return {fmaf(a, x.x, y.x), fmaf(a, x.y, y.y), fmaf(a, x.z, y.z), fmaf(a, x.w, y.w)};
}

// Reads an optional scalar on the device.
template <class T>
CUTLASS_DEVICE T value_or(const T* scalar, T otherwise) {
  return scalar ? *scalar : otherwise;
}

// Tells whether `0 <= index < length`.
CUTLASS_DEVICE bool in_range(int index, int length) { return unsigned(index) < unsigned(length); }

}  // namespace jax_cutlass
