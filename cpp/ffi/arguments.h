// The named buffers and attributes of one launch.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/common/types.h"

namespace jax_cutlass::ffi {

// It remembers what has been asked for, so that nothing that a call brings is silently ignored.
class Arguments {
 public:
  using Value = std::variant<int64_t, float, std::string_view>;

  struct Buffer {
    Tensor tensor;
    int place;  // Among the call's operands, then its results
    bool is_written, is_known = false;
  };

  void add(const Buffer& buffer) { buffers_.push_back(buffer); }
  void set(std::string_view name, Value value) { attributes_.push_back({std::string(name), value}); }

  const std::vector<Buffer>& buffers() const { return buffers_; }

  Tensor operand(std::string_view name) { return required(optional_operand(name), name); }
  Tensor result(std::string_view name) { return required(optional_result(name), name); }
  Tensor optional_operand(std::string_view name) { return find(name, false); }
  Tensor optional_result(std::string_view name) { return find(name, true); }

  // Those that are called `prefix` and a number, in the call's order.
  std::vector<Tensor> numbered(std::string_view prefix, bool is_written);

  int integer(std::string_view name);
  int integer_or(std::string_view name, int usual) { return has(name) ? integer(name) : usual; }
  bool flag(std::string_view name) { return integer(name) != 0; }
  float real(std::string_view name) { return get<float>(name); }
  std::string_view text(std::string_view name) { return get<std::string_view>(name); }
  bool has(std::string_view attribute) const;

  // The enumerator whose name, among `names`, is the attribute's text.
  template <class Enum, size_t kCount>
  Enum choice(std::string_view name, const std::string_view (&names)[kCount]) {
    const std::string_view chosen = text(name);
    for (size_t i = 0; i < kCount; ++i) {
      if (names[i] == chosen) return Enum(i);
    }
    refuse_unknown(name, chosen);
  }

  // Throws if there is a buffer or an attribute that nobody has asked for.
  void refuse_the_rest() const;

  [[noreturn]] static void refuse_unknown(std::string_view kind, std::string_view name);

 private:
  struct Attribute {
    std::string name;
    Value value;
    bool is_known = false;
  };

  Tensor find(std::string_view name, bool is_written);
  static Tensor required(const Tensor& found, std::string_view name);

  // The value that was set last.
  const Value& value(std::string_view name);

  template <class T>
  T get(std::string_view name) {
    if (const T* found = std::get_if<T>(&value(name))) return *found;
    throw std::invalid_argument("the attribute " + std::string(name) + " has the wrong type");
  }

  std::vector<Buffer> buffers_;
  std::vector<Attribute> attributes_;
};

}  // namespace jax_cutlass::ffi
