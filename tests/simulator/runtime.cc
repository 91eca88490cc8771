// Stands in for the CUDA runtime, as a small Ada card, and offers the extension's handlers to XLA's CPU backend.

#include <algorithm>
#include <fstream>
#include <mutex>
#include <sstream>

#include "ffi/targets.h"
#include "machine.h"

namespace simulator {
namespace {

using jax_cutlass::require;
using jax_cutlass::ffi::kTargets;

constexpr int kMultiprocessors = 4;
constexpr size_t kDefaultSharedBytes = 48 * 1024, kMaxSharedBytes = 99 * 1024, kMaxParameterBytes = 32764;

struct Kernel {
  std::string name;
  size_t reserved_shared_bytes = 0;
  std::once_flag parsed;
  std::unique_ptr<Program> program;
};

// By the address of their host stubs. Only static initializers add to it.
std::map<const void*, Kernel>& kernels() {
  static std::map<const void*, Kernel> kernels;
  return kernels;
}

const Program& program_of(Kernel& kernel) {
  static const std::string ptx = (std::ostringstream() << std::ifstream(PTX_PATH).rdbuf()).str();
  std::call_once(kernel.parsed, [&] {
    const std::string_view text = ptx;
    const size_t begin = text.find(".entry " + kernel.name + "(");
    require(begin != text.npos, "this kernel has no PTX");
    const size_t last = text.rfind("ret;", text.find(".entry ", begin + 1));
    kernel.program = std::make_unique<Program>(text.substr(begin, text.find("\n}", last) - begin), text);
  });
  return *kernel.program;
}

thread_local std::vector<Buffer> buffers;  // Those of the call that is running
thread_local cudaLaunchConfig_t pushed;

void launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  Kernel& kernel = kernels().at(stub);
  const Program& program = program_of(kernel);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t shared_bytes = program.dynamic_shared_offset + config.dynamicSmemBytes;
  require(grid.x > 0 && grid.x <= INT_MAX && grid.y > 0 && grid.y < 65536 && grid.z == 1, "a bad grid");
  require(block.x % kLanes == 0 && block.x <= program.max_threads && block.y * block.z == 1, "a bad block");
  require(config.numAttrs == 0, "this card has no clusters");
  require(shared_bytes <= kDefaultSharedBytes || config.dynamicSmemBytes <= kernel.reserved_shared_bytes,
          "the shared memory was not reserved");
  require(shared_bytes <= kMaxSharedBytes && program.parameter_bytes <= kMaxParameterBytes, "the kernel is too large");

  Launch launch{program, {grid.x, grid.y}, block.x, config.dynamicSmemBytes, {}, buffers};
  launch.parameters.resize(program.parameter_bytes);
  for (const auto& [offset, bytes] : program.parameters) std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  try {
    run(launch);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(error.what() + (" of " + kernel.name));
  }
}

Buffer buffer_of(void* argument, bool is_writable) {
  const xla::ffi::AnyBuffer buffer(static_cast<XLA_FFI_Buffer*>(argument));
  return {static_cast<char*>(buffer.untyped_data()), buffer.size_bytes(), is_writable};
}

// Runs a handler with a made-up stream. Its results start as NaN, unless they are operands too.
template <size_t kTarget>
XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return kTargets[kTarget].handler(frame);
  }
  buffers.clear();
  for (int i = 0; i < frame->args.size; ++i) buffers.push_back(buffer_of(frame->args.args[i], false));
  for (int i = 0; i < frame->rets.size; ++i) {
    const Buffer result = buffer_of(frame->rets.rets[i], true);
    auto is_result = [&](const Buffer& other) { return other.bytes && other.data == result.data; };
    if (std::ranges::none_of(buffers, is_result)) std::fill_n(result.data, result.bytes, kPoison);
    buffers.push_back(result);
  }
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* { return args->stream = 0, nullptr; };
  XLA_FFI_CallFrame copy = *frame;
  copy.api = &api;
  return kTargets[kTarget].handler(&copy);
}

}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {

// Null for a name that the extension lacks.
[[gnu::visibility("default")]] XLA_FFI_Handler* simulated_handler(const char* name) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    XLA_FFI_Handler* found = nullptr;
    return ((found = std::string_view(kTargets[I].name) == name ? on_cpu<I> : found), ...);
  }(std::make_index_sequence<std::size(kTargets)>());
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = std::map<cudaDeviceAttr, int>{{cudaDevAttrComputeCapabilityMajor, 8},
                                         {cudaDevAttrComputeCapabilityMinor, 9},
                                         {cudaDevAttrMultiProcessorCount, kMultiprocessors},
                                         {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMaxSharedBytes}}
               .at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute, int bytes) {
  Kernel& kernel = kernels().at(stub);
  kernel.reserved_shared_bytes = bytes;
  return program_of(kernel).dynamic_shared_offset + bytes <= kMaxSharedBytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  auto holds = [&](const Buffer& buffer) {
    return buffer.is_writable && buffer.holds(static_cast<char*>(data), bytes);
  };
  require(std::ranges::any_of(buffers, holds), "a memset outside the results");
  std::memset(data, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  return launch(*config, stub, arguments), cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the simulator refused"; }

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return cudaErrorNotSupported;
}

// The rest is what nvcc's own stubs call.

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t) {
  pushed = {grid, block, shared_bytes};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void*) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared_bytes = pushed.dynamicSmemBytes;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  return launch({grid, block, shared_bytes}, stub, arguments), cudaSuccess;
}

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) { kernels()[stub].name = name; }
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }

}  // extern "C"
