#include "ffi/call.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "ffi/operations.h"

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
  Tensor tensor;
  tensor.dtype = to_dtype(buffer.element_type());
  tensor.rank = dims.size();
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

// One launch's use of a buffer.
struct Use {
  const Arguments::Buffer* buffer;
  const Arguments* launch;

  const char* begin() const { return buffer->tensor.as<char>(); }
  const char* end() const { return begin() + buffer->tensor.bytes(); }
};

bool may_overlap(const Use& written, const Use& other) {
  if (written.launch != other.launch) return written.buffer->place == other.buffer->place;
  const Tensor &out = written.buffer->tensor, &c = other.buffer->tensor;
  return out.name == "out" && c.name == "c" && out.data == c.data && out.dtype == c.dtype;
}

Arguments arguments_from(xla::ffi::Dictionary attributes) {
  Arguments arguments;
  for (const std::string_view name : attributes) {
    if (attributes.contains<int64_t>(name)) {
      arguments.set(name, unwrap(attributes.get<int64_t>(name)));
    } else if (attributes.contains<float>(name)) {
      arguments.set(name, unwrap(attributes.get<float>(name)));
    } else if (attributes.contains<std::string_view>(name)) {
      arguments.set(name, unwrap(attributes.get<std::string_view>(name)));
    } else {
      Arguments::refuse_unknown("attribute", name);
    }
  }
  return arguments;
}

// Gives `arguments` the buffers that one of its lists names.
void pass_buffers(const Call& call, Arguments& arguments, std::string_view list, bool is_written) {
  for (std::string_view words = arguments.text(list); !words.empty();) {
    const std::string_view word = words.substr(0, words.find(' ')), name = word.substr(0, word.find(':'));
    words.remove_prefix(std::min(word.size() + 1, words.size()));
    int place = -1;
    if (name.size() < word.size()) std::from_chars(word.data() + name.size() + 1, word.data() + word.size(), place);
    require(place >= (is_written ? call.num_operands : 0) && place < std::ssize(call.buffers),
            "a launch names a buffer that the call lacks, or writes to an operand");
    Tensor tensor = call.buffers[place];
    tensor.name = name;
    arguments.add({.tensor = tensor, .place = place, .is_written = is_written});
  }
}

}  // namespace

Call::Call(Stream stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
           const XLA_FFI_Attrs* attributes)
    : stream(stream), num_operands(operands.size()), attributes(attributes) {
  for (size_t i = 0; i < operands.size(); ++i)
    buffers.push_back(to_tensor(unwrap(operands.get<xla::ffi::AnyBuffer>(i))));
  for (size_t i = 0; i < results.size(); ++i)
    buffers.push_back(to_tensor(*unwrap(results.get<xla::ffi::AnyBuffer>(i))));
}

std::vector<Arguments> Call::read_launches() const {
  const xla::ffi::Dictionary dictionary(attributes);
  std::vector<Arguments> launches;
  while (launches.size() < dictionary.size()) {
    const std::string name = "launch" + std::to_string(launches.size());
    require(dictionary.contains(name), "this call has an attribute that is no launch");
    Arguments& arguments = launches.emplace_back(arguments_from(unwrap(dictionary.get<xla::ffi::Dictionary>(name))));
    pass_buffers(*this, arguments, "reads", /*is_written=*/false);
    pass_buffers(*this, arguments, "writes", /*is_written=*/true);
  }
  return launches;
}

void Call::enqueue(std::vector<Arguments> launches) const {
  std::vector<std::pair<Launch, Stream>> ready;
  for (Arguments& arguments : launches) {
    const int overlap = arguments.integer_or("overlap", 0);
    require(overlap >= 0 && overlap <= (ready.empty() ? 0 : int(Overlap::kAllButRows)), "this launch cannot overlap");
    if (overlap) ready.back().second.next_overlaps = true;
    ready.emplace_back(read_launch(arguments), stream).second.overlap = Overlap(overlap);
    arguments.refuse_the_rest();
  }
  for (const auto& [launch, own_stream] : ready) launch(own_stream);
}

void refuse_overlaps(std::span<const Arguments> launches) {
  std::vector<Use> uses;
  for (const Arguments& launch : launches) {
    for (const Arguments::Buffer& buffer : launch.buffers()) {
      if (buffer.tensor.data) uses.push_back({&buffer, &launch});
    }
  }
  std::ranges::sort(uses, {}, &Use::begin);
  auto refuse = [](const Use& written, const Use& other) {
    if (may_overlap(written, other)) return;
    throw std::invalid_argument("XLA placed the result " + std::string(written.buffer->tensor.name) + " over " +
                                std::string(other.buffer->tensor.name) +
                                ", which the kernel still needs. Pass the call's result and its c through "
                                "jax.lax.optimization_barrier");
  };
  // Only uses that start inside one another are compared, so a long list of distinct buffers takes linear time.
  for (auto first = uses.begin(); first != uses.end(); ++first) {
    for (auto second = first + 1; second != uses.end() && second->begin() < first->end(); ++second) {
      if (first->buffer->is_written) refuse(*first, *second);
      if (second->buffer->is_written) refuse(*second, *first);
    }
  }
}

}  // namespace jax_cutlass::ffi
