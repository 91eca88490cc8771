// One XLA custom call, which enqueues one launch or several, in order.
//
// Its attributes are a dictionary for each: "launch0", "launch1" and so on. There, "operation" says what to run, and
// "reads" and "writes" name its buffers, as in "x:0 w:1". The numbers count the call's operands, then its results, so a
// launch can read what an earlier one wrote. The other entries are the operation's own.
#pragma once

#include <span>

#include "ffi/arguments.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutlass::ffi {

struct Call {
  Stream stream;
  std::vector<Tensor> buffers;  // The operands, then the results
  int num_operands;
  xla::ffi::Dictionary attributes;

  Call(Stream stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  // Gives `arguments` one of the buffers, under a name.
  void pass(Arguments& arguments, std::string_view name, int place, bool is_written) const;

  // Checks the launches' arguments, and enqueues them.
  void run(std::span<Arguments> launches) const;
};

// With the dictionary's numbers and texts as its attributes.
Arguments arguments_from(xla::ffi::Dictionary attributes);

// Removes the first of some words, which have spaces between them, and returns it.
std::string_view pop_word(std::string_view& words);

void run_launches(const Call& call);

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
