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
  const XLA_FFI_Attrs* attributes;

  Call(Stream stream, xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       const XLA_FFI_Attrs* attributes);

  // Gives each launch its attributes, and its buffers by name.
  std::vector<Arguments> read_launches() const;

  // Checks every launch's arguments, and then enqueues them all.
  void enqueue(std::vector<Arguments> launches) const;
};

// Throws if a result overlaps a buffer that a launch still needs.
void refuse_overlaps(std::span<const Arguments> launches);

}  // namespace jax_cutlass::ffi
