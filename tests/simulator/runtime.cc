// Stands in for the CUDA runtime, as a small Ada or Hopper card, and offers the extension's handlers to XLA's CPU
// backend.

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "ffi/targets.h"
#include "machine.h"
#include "tma.h"

namespace simulator {
namespace {

using jax_cutlass::require;
using jax_cutlass::ffi::kTargets;

constexpr int kMultiprocessors = 4;
constexpr size_t kDefaultSharedBytes = 48 * 1024, kMaxParameterBytes = 32764;

// By device ordinal
constexpr struct Card {
  int capability;
  size_t shared_bytes;
  unsigned cluster_size;
} kCards[] = {{89, 99 * 1024, 1}, {90, 227 * 1024, 8}};

std::atomic<int> ordinal;

struct Kernel {
  std::string name;
  std::atomic<size_t> reserved_shared_bytes;
  std::array<std::unique_ptr<Program>, std::size(kCards)> programs;
};

// By the address of their host stubs. Only static initializers add to it.
std::map<const void*, Kernel>& kernels() {
  static std::map<const void*, Kernel> kernels;
  return kernels;
}

// The text of every PTX file, without comments, by the compute capability that it is for.
const std::multimap<int, std::string, std::greater<>>& modules() {
  static const auto modules = [] {
    std::multimap<int, std::string, std::greater<>> modules;
    const char* folder = std::getenv("SIMULATED_PTX");
    for (const auto& file : std::filesystem::recursive_directory_iterator(folder ? folder : PTX_FOLDER)) {
      if (file.path().extension() != ".ptx") continue;
      std::string text, line;
      for (std::ifstream lines(file.path()); std::getline(lines, line);) text += line.substr(0, line.find("//")) + '\n';
      const int capability = std::atoi(&text.at(text.find(".target sm_") + 11));
      modules.emplace(capability, std::move(text));
    }
    return modules;
  }();
  return modules;
}

// From the newest PTX that the card can run.
const Program& program_of(Kernel& kernel) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  std::unique_ptr<Program>& program = kernel.programs[ordinal];
  for (auto module = modules().lower_bound(kCards[ordinal].capability); !program; ++module) {
    require(module != modules().end(), "this card has no code for the kernel");
    const size_t begin = module->second.find(".entry " + kernel.name + "(");
    if (begin != std::string::npos) program = std::make_unique<Program>(module->second, begin);
  }
  return *program;
}

thread_local std::vector<Buffer> buffers;  // Those of the call that is running
thread_local cudaLaunchConfig_t pushed;

// XLA's threads flush them to zero, and a card does not.
struct KeepSubnormals {
  std::fenv_t callers;

  KeepSubnormals() { std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV); }
  ~KeepSubnormals() { std::fesetenv(&callers); }
};

void launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  Kernel& kernel = kernels().at(stub);
  const Program& program = program_of(kernel);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t shared_bytes = program.dynamic_shared_offset + config.dynamicSmemBytes;
  require(grid.x > 0 && grid.x <= INT_MAX && grid.y > 0 && grid.y < 65536 && grid.z == 1, "a bad grid");
  require(block.x % kLanes == 0 && block.x <= program.max_threads && block.y * block.z == 1, "a bad block");
  const bool sets_cluster = config.numAttrs && config.attrs[0].id == cudaLaunchAttributeClusterDimension;
  const unsigned cluster_size = sets_cluster ? config.attrs[0].val.clusterDim.x : program.cluster_size;
  require(cluster_size <= kCards[ordinal].cluster_size && grid.x % cluster_size == 0, "a bad cluster");
  require(shared_bytes <= kDefaultSharedBytes || config.dynamicSmemBytes <= kernel.reserved_shared_bytes,
          "the shared memory was not reserved");
  require(shared_bytes <= kCards[ordinal].shared_bytes && program.parameter_bytes <= kMaxParameterBytes,
          "the kernel is too large");

  Launch launch{program, {grid.x, grid.y}, block.x, cluster_size, config.dynamicSmemBytes, {}, buffers};
  launch.parameters.resize(program.parameter_bytes);
  for (const auto& [offset, bytes] : program.parameters) std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  const KeepSubnormals keep;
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
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    return args->device_ordinal = ordinal, nullptr;
  };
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

[[gnu::visibility("default")]] void simulate_hopper(bool is_hopper) { ordinal = is_hopper; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = std::map<cudaDeviceAttr, int>{{cudaDevAttrComputeCapabilityMajor, kCards[device].capability / 10},
                                         {cudaDevAttrComputeCapabilityMinor, kCards[device].capability % 10},
                                         {cudaDevAttrMultiProcessorCount, kMultiprocessors},
                                         {cudaDevAttrMaxSharedMemoryPerBlockOptin, kCards[device].shared_bytes}}
               .at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute, int bytes) {
  Kernel& kernel = kernels().at(stub);
  kernel.reserved_shared_bytes = bytes;
  return program_of(kernel).dynamic_shared_offset + bytes <= kCards[ordinal].shared_bytes ? cudaSuccess
                                                                                          : cudaErrorInvalidValue;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  auto holds = [&](const Buffer& buffer) {
    return buffer.is_writable && buffer.holds(static_cast<char*>(data), bytes);
  };
  require(std::ranges::any_of(buffers, holds), "a memset outside the results");
  std::memset(data, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  auto holds = [&](const Buffer& buffer) { return buffer.holds(static_cast<const char*>(from), bytes); };
  require(std::ranges::any_of(buffers, holds), "a copy from outside the call's arrays");
  cudaMemsetAsync(to, 0, bytes, nullptr);
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  return launch(*config, stub, arguments), cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the simulator refused"; }

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return *function = reinterpret_cast<void*>(encode_tensor_map), cudaSuccess;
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
