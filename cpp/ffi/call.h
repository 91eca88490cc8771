// One XLA custom call, seen as named tensors and integers.
//
// Most operands are optional, so every handler takes a variable number of them, and the attributes "operands" and
// "results" name those that are present, in order, with spaces between.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/formats/format.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutlass::ffi {

class Call {
 public:
  Call(Stream stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  Stream stream() const { return stream_; }

  // The operand or result of that name.
  Tensor tensor(std::string_view name) const;
  Tensor optional(std::string_view name) const;
  std::vector<Tensor> starting_with(std::string_view prefix) const;

  int64_t integer(std::string_view name) const;
  int64_t integer_or(std::string_view name, int64_t otherwise) const;
  bool flag(std::string_view name) const { return integer(name) != 0; }

  // What every product's call has: its quantized operands' scales, and the type that its other 16-bit arrays share.
  Quantization quantization() const;
  DType element() const;

 private:
  Stream stream_;
  xla::ffi::Dictionary attributes_;
  std::vector<std::pair<std::string_view, Tensor>> tensors_;
};

// The XLA handler that runs `function`. It may be captured in a CUDA graph, so `function` must only enqueue work.
template <void (*function)(const Call&)>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  using namespace xla::ffi;
  static auto* bound = Ffi::Bind()
                           .Ctx<PlatformStream<cudaStream_t>>()
                           .Ctx<DeviceOrdinal>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs()
                           .To(
                               [](cudaStream_t stream, int32_t device, RemainingArgs operands, RemainingRets results,
                                  Dictionary attributes) {
                                 try {
                                   function(Call({stream, device}, operands, results, attributes));
                                   return Error::Success();
                                 } catch (const std::invalid_argument& error) {
                                   return Error::InvalidArgument(std::string("jax_cutlass: ") + error.what());
                                 } catch (const std::exception& error) {
                                   return Error::Internal(std::string("jax_cutlass: ") + error.what());
                                 }
                               },
                               {Traits::kCmdBufferCompatible})
                           .release();
  return bound->Call(frame);
}

}  // namespace jax_cutlass::ffi
