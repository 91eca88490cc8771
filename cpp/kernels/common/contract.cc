#include "kernels/common/contract.h"

#include <algorithm>
#include <span>

namespace jax_cutlass {
namespace {

std::string text_of(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t length : shape) {
    text += (text.empty() ? "" : ", ") + (length == kAnyLength ? "any" : std::to_string(length));
  }
  return "[" + text + "]";
}

bool has_shape(const Tensor& tensor, std::span<const int64_t> shape) {
  for (size_t axis = 0; axis < std::size(tensor.dims); ++axis) {
    const int64_t wanted = axis < shape.size() ? shape[shape.size() - 1 - axis] : 1;
    if (wanted != kAnyLength && wanted != tensor.from_end(axis)) return false;
  }
  return true;
}

}  // namespace

void expect(const Tensor& tensor, std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape) {
  if (!tensor || (std::ranges::count(dtypes, tensor.dtype) && has_shape(tensor, shape))) return;
  std::string wanted;
  for (DType dtype : dtypes) wanted += (wanted.empty() ? "" : " or ") + std::string(name_of(dtype));
  throw std::invalid_argument(std::string(tensor.name) + " is " + std::string(name_of(tensor.dtype)) +
                              text_of({tensor.dims, size_t(tensor.rank)}) + ", but the kernel takes " + wanted +
                              text_of(shape) + ": build the call with jax_cutlass's own functions");
}

}  // namespace jax_cutlass
