#include "ffi/call.h"

#include <algorithm>
#include <limits>

namespace jax_cutlass::ffi {
namespace {

DType to_dtype(xla::ffi::DataType type) {
  switch (type) {
    case xla::ffi::BF16:
      return DType::kBFloat16;
    case xla::ffi::F16:
      return DType::kFloat16;
    case xla::ffi::F32:
      return DType::kFloat32;
    case xla::ffi::S32:
      return DType::kInt32;
    case xla::ffi::U8:
      return DType::kUInt8;
    case xla::ffi::F8E4M3FN:
      return DType::kFloat8E4M3;
    case xla::ffi::F8E5M2:
      return DType::kFloat8E5M2;
    default:
      throw std::invalid_argument("a buffer has a dtype that no kernel takes");
  }
}

Tensor to_tensor(const xla::ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  require(dims.size() <= 3, "a buffer has more than three axes");
  Tensor tensor{.dtype = to_dtype(buffer.element_type()), .rank = int(dims.size())};
  std::copy(dims.begin(), dims.end(), tensor.dims);
  for (int64_t length : dims) require(length <= std::numeric_limits<int>::max(), "an axis is 2**31 long or longer");
  tensor.data = tensor.size() ? buffer.untyped_data() : nullptr;
  return tensor;
}

template <class T>
T unwrap(xla::ffi::ErrorOr<T> maybe) {
  if (maybe.has_error()) throw std::invalid_argument(maybe.error().message());
  return maybe.value();
}

std::string_view pop_word(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(word.size() + 1, words.size()));
  return word;
}

}  // namespace

Call::Call(Stream stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
           xla::ffi::Dictionary attributes)
    : stream_(stream), attributes_(attributes) {
  auto names = unwrap(attributes.get<std::string_view>("operands"));
  for (size_t i = 0; i < operands.size(); ++i) {
    tensors_.emplace_back(pop_word(names), to_tensor(unwrap(operands.get<xla::ffi::AnyBuffer>(i))));
  }
  names = unwrap(attributes.get<std::string_view>("results"));
  for (size_t i = 0; i < results.size(); ++i) {
    tensors_.emplace_back(pop_word(names), to_tensor(*unwrap(results.get<xla::ffi::AnyBuffer>(i))));
  }
}

Tensor Call::optional(std::string_view name) const {
  for (const auto& [candidate, tensor] : tensors_) {
    if (candidate == name) return tensor;
  }
  return {};
}

std::vector<Tensor> Call::starting_with(std::string_view prefix) const {
  std::vector<Tensor> found;
  for (const auto& [name, tensor] : tensors_) {
    if (name.starts_with(prefix)) found.push_back(tensor);
  }
  return found;
}

Tensor Call::tensor(std::string_view name) const {
  const Tensor found = optional(name);
  if (!found) throw std::invalid_argument("the call lacks the buffer " + std::string(name));
  return found;
}

int64_t Call::integer(std::string_view name) const { return unwrap(attributes_.get<int64_t>(name)); }

int64_t Call::integer_or(std::string_view name, int64_t otherwise) const {
  return attributes_.contains(name) ? integer(name) : otherwise;
}

Quantization Call::quantization() const {
  return {.w_scales = {optional("w_scales"), optional("second_w_scales")},
          .zero_points = {optional("w_zero_points"), optional("second_w_zero_points")},
          .group_size = int(integer_or("group_size", 0)),
          .x_scales = optional("x_scales"),
          .x_block_rows = int(integer_or("x_block_rows", 1))};
}

DType Call::element() const {
  const bool any_float16 = std::ranges::any_of(tensors_, [](const auto& named) {
    return named.second.dtype == DType::kFloat16 && !named.first.ends_with("scales");
  });
  return any_float16 ? DType::kFloat16 : DType::kBFloat16;
}

}  // namespace jax_cutlass::ffi
