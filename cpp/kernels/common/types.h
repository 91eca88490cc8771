// Defines the plain types in which handlers describe a call to a launcher.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jax_cutlass {

enum class DType : int { kBFloat16, kFloat16, kFloat32, kInt32, kUInt8, kFloat8E4M3, kFloat8E5M2 };

constexpr std::string_view kDTypeNames[] = {"bfloat16", "float16",       "float32",    "int32",
                                            "uint8",    "float8_e4m3fn", "float8_e5m2"};

constexpr std::string_view name_of(DType dtype) { return kDTypeNames[int(dtype)]; }

constexpr bool is_fp8(DType dtype) { return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2; }

constexpr int size_of(DType dtype) {
  return dtype == DType::kUInt8 || is_fp8(dtype) ? 1 : dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 2;
}

// A tensor is a dense row-major array on the device. An optional array that the call leaves out is a default `Tensor`.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kUInt8;
  int rank = -1;
  int64_t dims[3] = {};
  std::string_view name;  // Error messages use this.

  explicit operator bool() const { return rank >= 0; }

  // Counts from the last axis, which is 0. An axis that the array lacks has length 1.
  int64_t from_end(int axis) const { return axis < rank ? dims[rank - 1 - axis] : 1; }
  int64_t columns() const { return from_end(0); }
  int64_t rows() const { return from_end(1); }
  int64_t matrices() const { return from_end(2); }
  int64_t size() const { return *this ? matrices() * rows() * columns() : 0; }
  int64_t bytes() const { return size() * size_of(dtype); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// This says how much a kernel may do under PDL before the one ahead of it has ended. arch/pdl.cuh has the rules.
enum class Overlap : int { kNone, kSetup, kAllButRows };

// A stream says where a launch goes.
struct Stream {
  cudaStream_t handle;
  int device;
  Overlap overlap = Overlap::kNone;
  bool next_overlaps = false;  // Whether the same call has a later launch that may start before this one ends.
  bool loads_only = false;     // Whether the launch only loads its kernels.
};

// Launchers report failure by throwing, and the handler hands the message to XLA.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

template <class T>
constexpr T ceil_div(T a, T b) {
  return a / b + (a % b > 0);
}

}  // namespace jax_cutlass
