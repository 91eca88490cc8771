#include "ffi/aligned_copies.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "kernels/arch/launch.h"

namespace jax_cutlass::ffi {
namespace {

constexpr int kAlignment = 16;

// XLA takes its scratch back when a handler returns, but a graph is replayed long after that. So the graphs that copy
// a buffer share memory of their own. Calls that run at once on one buffer only read it, and so copy the same bytes.
struct GraphMemory {
  void* data = nullptr;
  std::atomic<int> graphs = 0;
};

struct Registry {
  std::mutex mutex;
  std::map<std::tuple<int, void*, int64_t>, GraphMemory> by_buffer;
};

Registry& registry() {
  static auto* const registry = new Registry;  // It is never destroyed, since graphs may outlive static objects.
  return *registry;
}

[[noreturn]] void refuse_size(int64_t bytes) {
  throw std::runtime_error("the GPU has no room for an aligned copy of a slice of " + std::to_string(bytes) +
                           " bytes: start the slice on a multiple of 16 bytes");
}

void* memory_of_graph(cudaGraph_t graph, int device, const Tensor& buffer) {
  std::lock_guard lock(registry().mutex);
  GraphMemory& memory = registry().by_buffer[{device, buffer.data, buffer.bytes()}];
  if (!memory.data) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // The other modes forbid allocating.
    check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing a capture");
    const cudaError_t status = cudaMalloc(&memory.data, buffer.bytes());
    check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "restoring a capture");
    if (status != cudaSuccess) refuse_size(buffer.bytes());
  }
  // The destructor may not call CUDA, so it leaves the freeing to `free_idle_copies`.
  const auto release = [](void* memory) { --static_cast<GraphMemory*>(memory)->graphs; };
  cudaUserObject_t owner;
  check_cuda(cudaUserObjectCreate(&owner, &memory, release, 1, cudaUserObjectNoDestructorSync), "making an owner");
  ++memory.graphs;
  check_cuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove), "giving memory to a graph");
  return memory.data;
}

void* memory_for(Stream stream, const Tensor& buffer, xla::ffi::ScratchAllocator& allocator) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  check_cuda(cudaStreamGetCaptureInfo(stream.handle, &status, nullptr, &graph), "querying a stream");
  if (status == cudaStreamCaptureStatusActive) return memory_of_graph(graph, stream.device, buffer);
  if (const std::optional<void*> scratch = allocator.Allocate(buffer.bytes(), kAlignment)) return *scratch;
  refuse_size(buffer.bytes());
}

}  // namespace

AlignedCopies::AlignedCopies(Call& call, xla::ffi::ScratchAllocator& allocator) : stream_(call.stream) {
  for (int place = 0; place < std::ssize(call.buffers); ++place) {
    Tensor& buffer = call.buffers[place];
    if (reinterpret_cast<uintptr_t>(buffer.data) % kAlignment == 0) continue;
    const bool is_result = place >= call.num_operands;
    // A buffer that comes twice has one copy, so an `out` that is `c` stays so.
    auto copy = std::ranges::find_if(
        copies_, [&](const Copy& other) { return other.original == buffer.data && other.bytes == buffer.bytes(); });
    if (copy == copies_.end()) {
      copy = copies_.insert(copy, {buffer.data, memory_for(stream_, buffer, allocator), buffer.bytes()});
      if (!is_result) enqueue_copy(stream_, copy->aligned, copy->original, copy->bytes);
    }
    copy->is_result |= is_result;
    buffer.data = copy->aligned;
  }
}

void AlignedCopies::copy_results_back() const {
  for (const Copy& copy : copies_) {
    if (copy.is_result) enqueue_copy(stream_, copy.original, copy.aligned, copy.bytes);
  }
}

void free_idle_copies(int device) {
  std::lock_guard lock(registry().mutex);
  std::erase_if(registry().by_buffer, [&](const auto& entry) {
    const bool is_idle = std::get<0>(entry.first) == device && entry.second.graphs == 0;
    if (is_idle) check_cuda(cudaFree(entry.second.data), "freeing an aligned copy");
    return is_idle;
  });
}

}  // namespace jax_cutlass::ffi
