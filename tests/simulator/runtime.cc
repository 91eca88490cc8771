// Stands in for the CUDA runtime, as a small Ada or Hopper card, and offers the extension's handlers to XLA's CPU
// backend.

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <filesystem>
#include <fstream>
#include <list>
#include <mutex>

#include "ffi/call.h"
#include "ffi/handlers.h"
#include "machine.h"
#include "tma.h"

namespace simulator {
namespace {

using jax_cutlass::require;

constexpr int kMultiprocessors = 4;
constexpr size_t kDefaultSharedBytes = 48 * 1024, kMaxParameterBytes = 32764;

// By device ordinal
constexpr struct Card {
  int capability;
  size_t shared_bytes;
  unsigned cluster_size;
} kCards[] = {{89, 99 * 1024, 1}, {90, 227 * 1024, 8}};

std::atomic<int> ordinal;
std::atomic<bool> misaligns;

struct Kernel {
  std::string name;
  std::atomic<size_t> reserved_shared_bytes;
  std::array<std::atomic<bool>, std::size(kCards)> is_loaded;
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
thread_local std::list<std::vector<char>> allocations;
thread_local bool has_released;  // Whether the call's latest kernel let the next one start early

// XLA's threads flush them to zero, and a card does not.
struct KeepSubnormals {
  std::fenv_t callers;

  KeepSubnormals() { std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV); }
  ~KeepSubnormals() { std::fesetenv(&callers); }
};

void launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  Kernel& kernel = kernels().at(stub);
  const Program& program = program_of(kernel);
  require(kernel.is_loaded[ordinal], "a kernel that the initialize stage did not load");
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
  has_released = launch.has_released;
}

Buffer buffer_of(void* argument, bool is_writable) {
  const xla::ffi::AnyBuffer buffer(static_cast<XLA_FFI_Buffer*>(argument));
  return {static_cast<char*>(buffer.untyped_data()), buffer.size_bytes(), is_writable};
}

// Returns writable memory that lasts until the call ends, `excess` bytes past a multiple of 16.
char* allocate(size_t bytes, int excess) {
  char* data = allocations.emplace_back(bytes + excess, kPoison).data() + excess;
  buffers.push_back({data, bytes, true});
  return data;
}

// Runs both stages with a made-up stream. Results start as NaN, unless they are operands too.
XLA_FFI_Error* run_stages(XLA_FFI_CallFrame frame) {
  for (int i = 0; i < frame.args.size; ++i) buffers.push_back(buffer_of(frame.args.args[i], false));
  for (int i = 0; i < frame.rets.size; ++i) {
    const Buffer result = buffer_of(frame.rets.rets[i], true);
    auto is_result = [&](const Buffer& other) { return other.bytes && other.data == result.data; };
    if (std::ranges::none_of(buffers, is_result)) std::fill_n(result.data, result.bytes, kPoison);
    buffers.push_back(result);
  }
  XLA_FFI_Api api = *frame.api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* { return args->stream = 0, nullptr; };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    return args->device_ordinal = ordinal, nullptr;
  };
  api.XLA_FFI_DeviceMemory_Allocate = [](XLA_FFI_DeviceMemory_Allocate_Args* args) -> XLA_FFI_Error* {
    return args->data = allocate(args->size, 0), nullptr;
  };
  api.XLA_FFI_DeviceMemory_Free = [](XLA_FFI_DeviceMemory_Free_Args*) -> XLA_FFI_Error* { return nullptr; };
  frame.api = &api, frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = jax_cutlass::ffi::initialize(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE, has_released = false;
  if (XLA_FFI_Error* error = jax_cutlass::ffi::execute(&frame)) return error;
  if (!has_released) return nullptr;
  return xla::ffi::internal::CreateError(&api, xla::ffi::Error::Internal("the last kernel released XLA's next one"));
}

// Hands the call every buffer at an odd address, as XLA may on a GPU and never does on a CPU.
XLA_FFI_Error* run_misaligned(const XLA_FFI_CallFrame& frame) {
  std::vector<void*> arguments(frame.args.args, frame.args.args + frame.args.size);
  arguments.insert(arguments.end(), frame.rets.rets, frame.rets.rets + frame.rets.size);
  std::map<void*, char*> moved;
  std::vector<Buffer> originals;
  for (void* argument : arguments) {
    const Buffer original = originals.emplace_back(buffer_of(argument, false));
    if (!original.bytes) continue;
    char*& odd = moved[original.data];
    if (!odd) odd = static_cast<char*>(std::memcpy(allocate(original.bytes, 4), original.data, original.bytes));
    static_cast<XLA_FFI_Buffer*>(argument)->data = odd;
  }
  buffers.clear();
  XLA_FFI_Error* error = run_stages(frame);
  for (size_t i = 0; i < arguments.size(); ++i) {
    void* odd = std::exchange(static_cast<XLA_FFI_Buffer*>(arguments[i])->data, originals[i].data);
    if (i >= size_t(frame.args.size)) std::memmove(originals[i].data, odd, originals[i].bytes);
  }
  return error;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {

[[gnu::visibility("default")]] XLA_FFI_Error* simulated_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return jax_cutlass::ffi::execute(frame);
  }
  buffers.clear(), allocations.clear();
  return misaligns ? run_misaligned(*frame) : run_stages(*frame);
}

[[gnu::visibility("default")]] void simulate_hopper(bool is_hopper) { ordinal = is_hopper; }
[[gnu::visibility("default")]] void simulate_odd_addresses(bool is_on) { misaligns = is_on; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* stub) {
  return kernels().at(stub).is_loaded[ordinal] = true, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = std::map<cudaDeviceAttr, int>{{cudaDevAttrComputeCapabilityMajor, kCards[device].capability / 10},
                                         {cudaDevAttrComputeCapabilityMinor, kCards[device].capability % 10},
                                         {cudaDevAttrMultiProcessorCount, kMultiprocessors},
                                         {cudaDevAttrMaxSharedMemoryPerBlockOptin, kCards[device].shared_bytes}}
               .at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int bytes) {
  if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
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

const char* cudaGetErrorString(cudaError_t) { return "the simulator refused"; }

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return *function = reinterpret_cast<void*>(encode_tensor_map), cudaSuccess;
}

// Nothing is captured here, and nothing is launched through nvcc's stubs, but the linker needs these.

cudaError_t cudaMalloc(void**, size_t) { return cudaErrorNotSupported; }
cudaError_t cudaFree(void*) { return cudaErrorNotSupported; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaErrorNotSupported; }
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) {
  return cudaErrorNotSupported;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaErrorNotSupported;
}
cudaError_t __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
cudaError_t __cudaGetKernel() { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel() { return cudaErrorNotSupported; }

// nvcc's static initializers call the rest.

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) { kernels()[stub].name = name; }
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }

}  // extern "C"
