#include "ffi/arguments.h"

#include <algorithm>
#include <utility>

namespace jax_cutlass::ffi {

std::vector<Tensor> Arguments::numbered(std::string_view prefix, bool is_written) {
  std::vector<Tensor> found;
  for (Buffer& buffer : buffers_) {
    const std::string_view name = buffer.tensor.name;
    if (buffer.is_written != is_written || !name.starts_with(prefix)) continue;
    if (name.substr(prefix.size()) != std::to_string(found.size())) continue;
    buffer.is_known = true;
    found.push_back(buffer.tensor);
  }
  return found;
}

int Arguments::integer(std::string_view name) {
  const int64_t number = get<int64_t>(name);
  if (!std::in_range<int>(number)) throw std::invalid_argument("the attribute " + std::string(name) + " is too large");
  return number;
}

bool Arguments::has(std::string_view attribute) const {
  return std::ranges::find(attributes_, attribute, &Attribute::name) != attributes_.end();
}

void Arguments::refuse_the_rest() const {
  for (const Buffer& buffer : buffers_) {
    if (!buffer.is_known) refuse_unknown("buffer", buffer.tensor.name);
  }
  for (const Attribute& attribute : attributes_) {
    if (!attribute.is_known) refuse_unknown("attribute", attribute.name);
  }
}

void Arguments::refuse_unknown(std::string_view kind, std::string_view name) {
  throw std::invalid_argument(
      "this call has the " + std::string(kind) + " \"" + std::string(name) +
      "\", which its kernel does not know. If another version of jax_cutlass exported it, export it again");
}

Tensor Arguments::find(std::string_view name, bool is_written) {
  for (Buffer& buffer : buffers_) {
    if (buffer.tensor.name == name && buffer.is_written == is_written) return buffer.is_known = true, buffer.tensor;
  }
  return {};
}

Tensor Arguments::required(const Tensor& found, std::string_view name) {
  if (!found) throw std::invalid_argument("the call lacks the buffer " + std::string(name));
  return found;
}

const Arguments::Value& Arguments::value(std::string_view name) {
  const Value* found = nullptr;
  for (Attribute& attribute : attributes_) {
    if (attribute.name == name) attribute.is_known = true, found = &attribute.value;
  }
  if (!found) throw std::invalid_argument("the call lacks the attribute " + std::string(name));
  return *found;
}

}  // namespace jax_cutlass::ffi
