// Every kernel, memset and copy is enqueued through these functions, which heed `Stream::loads_only`.
#pragma once

#include <type_traits>

#include "kernels/arch/device.h"

namespace jax_cutlass {

struct LaunchConfig {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // This opts in to more than 48 KiB. The limit belongs to the kernel, and other threads launch it too, so it must be
  // the same in every launch.
  int max_shared_bytes = 0;
  int cluster_size = 1;
  int blocks_y = 1;
  bool waits = false;  // Whether the kernel calls `pdl_wait`. Only then may it overlap the one ahead.
};

void enqueue_kernel(Stream stream, const void* kernel, const LaunchConfig& config, void** arguments,
                    const char* action);

// `action` names the launch in an error.
template <class... Parameters>
void enqueue(Stream stream, const char* action, void (*kernel)(Parameters...), const LaunchConfig& config,
             const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  enqueue_kernel(stream, reinterpret_cast<const void*>(kernel), config, addresses, action);
}

// Has the multiprocessors that run `kernel` keep all the shared memory that they can. They change that amount only when
// they are idle, so without this the next kernel might not fit beside it.
void leave_room_for_next(Stream stream, const void* kernel);

void enqueue_clear(Stream stream, void* data, int64_t bytes);
void enqueue_copy(Stream stream, void* to, const void* from, int64_t bytes);

}  // namespace jax_cutlass
