#include "ffi/handlers.h"

#include <mutex>
#include <unordered_set>

#include "ffi/aligned_copies.h"
#include "ffi/call.h"

// Gives a handler its attributes undecoded.
template <>
struct xla::ffi::AttrDecoding<const XLA_FFI_Attrs*> {
  using Type = const XLA_FFI_Attrs*;
  static std::optional<Type> Decode(XLA_FFI_AttrType, void* attributes, DiagnosticEngine&) {
    return static_cast<Type>(attributes);
  }
};

namespace jax_cutlass::ffi {
namespace {

using xla::ffi::Error;

// XLA initializes every call each time that its program runs, so a call that was seen before must cost next to nothing.
class Fingerprint {
 public:
  explicit Fingerprint(const Call& call) {
    add(call.stream.device);
    add(*call.attributes);
    for (const Tensor& buffer : call.buffers) {
      add(uint64_t(buffer.dtype));
      for (int64_t length : buffer.dims) add(length);
    }
  }

  uint64_t value = 0;

 private:
  void add(uint64_t word) { value = (value ^ value >> 29 ^ word) * 0x9e3779b97f4a7c15 + 1; }
  void add(const XLA_FFI_ByteSpan& text) { add(std::hash<std::string_view>()({text.ptr, text.len})); }

  void add(const XLA_FFI_Attrs& attributes) {
    for (int64_t i = 0; i < attributes.size; ++i) {
      const void* attribute = attributes.attrs[i];
      if (attributes.types[i] == XLA_FFI_AttrType_DICTIONARY) add(*static_cast<const XLA_FFI_Attrs*>(attribute));
      if (attributes.types[i] == XLA_FFI_AttrType_STRING) add(*static_cast<const XLA_FFI_ByteSpan*>(attribute));
      if (attributes.types[i] != XLA_FFI_AttrType_SCALAR) continue;
      const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(attribute);
      if (scalar.dtype == XLA_FFI_DataType_S64) add(*static_cast<const int64_t*>(scalar.value));
    }
  }
};

void load_kernels(Call call, xla::ffi::ScratchAllocator&) {
  free_idle_copies(call.stream.device);
  static std::mutex mutex;
  static std::unordered_set<uint64_t> loaded;
  const uint64_t fingerprint = Fingerprint(call).value;
  if (std::lock_guard lock(mutex); loaded.contains(fingerprint)) return;

  call.stream.loads_only = true;
  // Nothing is read, but the driver checks the addresses in TMA descriptors.
  for (Tensor& buffer : call.buffers) buffer.data = reinterpret_cast<void*>(uintptr_t(buffer.data) / 16 * 16);
  call.enqueue(call.read_launches());
  std::lock_guard lock(mutex);
  loaded.insert(fingerprint);
}

void run_launches(Call call, xla::ffi::ScratchAllocator& allocator) {
  std::vector<Arguments> launches = call.read_launches();
  refuse_overlaps(launches);
  const AlignedCopies copies(call, allocator);
  call.enqueue(copies.empty() ? std::move(launches) : call.read_launches());
  copies.copy_results_back();
}

template <void (*function)(Call, xla::ffi::ScratchAllocator&), xla::ffi::ExecutionStage kStage>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  using namespace xla::ffi;
  const auto run = [](cudaStream_t stream, int32_t device, ScratchAllocator allocator, RemainingArgs operands,
                      RemainingRets results, const XLA_FFI_Attrs* attributes) {
    try {
      function(Call({stream, device}, operands, results, attributes), allocator);
      return Error::Success();
    } catch (const std::invalid_argument& error) {
      return Error::InvalidArgument(std::string("jax_cutlass: ") + error.what());
    } catch (const std::exception& error) {
      return Error::Internal(std::string("jax_cutlass: ") + error.what());
    }
  };
  static auto* bound = Ffi::Bind<kStage>()
                           .template Ctx<PlatformStream<cudaStream_t>>()
                           .template Ctx<DeviceOrdinal>()
                           .template Ctx<ScratchAllocator>()
                           .RemainingArgs()
                           .RemainingRets()
                           .template Attrs<const XLA_FFI_Attrs*>()
                           .To(run, {Traits::kCmdBufferCompatible})
                           .release();
  return bound->Call(frame);
}

}  // namespace

XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  return handle<load_kernels, xla::ffi::ExecutionStage::kInitialize>(frame);
}

XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  return handle<run_launches, xla::ffi::ExecutionStage::kExecute>(frame);
}

}  // namespace jax_cutlass::ffi
