// Wraps the PTX instructions that CUTLASS lacks, or wraps without telling the compiler that they touch memory.
// Shared-memory addresses are 32-bit offsets, as `shared_address` gives them.
#pragma once

#include <cutlass/cutlass.h>

#include <cstdint>

namespace jax_cutlass::ptx {

CUTLASS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Keeps the compiler from moving memory accesses across this point.
CUTLASS_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

// Hides where `value` came from, so that the compiler keeps it in a register instead of computing it again at each use.
CUTLASS_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, -1;" : "+r"(value));
  return value;
}

CUTLASS_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

CUTLASS_DEVICE float exp(float x) {
  x *= 1.4426950409f;
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The quotient is right to two units in the last place, and needs no call to a slow path.
CUTLASS_DEVICE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Unlike `fminf` and `fmaxf`, these keep a NaN.
CUTLASS_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

CUTLASS_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The tensor cores drop a float32's low 13 bits, which would shrink every product. Adding half of TF32's last place
// first makes that a rounding to nearest. `cvt.rna.tf32` takes more instructions, and an integer addition loses NaNs.
CUTLASS_DEVICE uint32_t round_for_tf32(uint32_t word) {
  asm("{ .reg .b32 power;\n"
      "and.b32 power, %0, 0xff800000;\n"
      "fma.rn.f32 %0, power, 0f3A000000, %0; }"
      : "+r"(word));
  return word;
}

// Copies 16 bytes in the background. Unless `valid`, it writes zeros and reads nothing.
CUTLASS_DEVICE void copy_async(uint32_t destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Does what `copy_async` does, for 4 bytes.
CUTLASS_DEVICE void copy_word_async(uint32_t destination, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source), "r"(valid ? 4 : 0)
               : "memory");
}

// Does what `copy_async` does, for data that is read once and so should be the first to leave L2. If `destination` is
// the sum of a per-thread and a per-warp value, ptxas 13.0 may encode an illegal instruction: end its arithmetic some
// other way.
CUTLASS_DEVICE void copy_async_once(uint32_t destination, const void* source, bool valid) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(destination),
               "l"(source), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

// Waits at a named barrier among `threads` threads of the block. `__syncthreads` uses barrier 0.
CUTLASS_DEVICE void sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Waits as `sync` does, and tells whether any of the threads gave a true `condition`.
CUTLASS_DEVICE bool sync_any(int barrier, int threads, bool condition) {
  int any = condition;
  asm volatile(
      "{ .reg .pred p;\n"
      "setp.ne.s32 p, %0, 0;\n"
      "bar.red.or.pred p, %1, %2, p;\n"
      "selp.s32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(barrier), "r"(threads)
      : "memory");
  return any;
}

CUTLASS_DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

CUTLASS_DEVICE void atomic_add(float* global, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(global), "f"(value));
}

// These two pass a flag between blocks. Whoever sees the value also sees what its writer had written or seen.
CUTLASS_DEVICE void store_release(uint64_t* global, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(global), "l"(value) : "memory");
}

CUTLASS_DEVICE uint64_t load_acquire(const uint64_t* global) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

// Computes `base + a * b` here and now, where the compiler would move it beside its use.
CUTLASS_DEVICE const char* offset_now(const char* base, uint32_t a, uint32_t b) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(a), "r"(b));
  return base;
}

// The rest needs compute capability 9.0.

// Orders this thread's ordinary shared-memory accesses with those of TMA and wgmma.
CUTLASS_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Writes to block `rank` of the cluster, and credits the 16 bytes to that block's `barrier`.
CUTLASS_DEVICE void store_to_block(const void* destination, int4 value, const void* barrier, int rank) {
  asm volatile(
      "{ .reg .b32 to, signal;\n"
      "mapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 signal, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [signal]; }" ::"r"(
          shared_address(destination)),
      "r"(shared_address(barrier)), "r"(rank), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

CUTLASS_DEVICE void atomic_add(float* global, float4 values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(values.x), "f"(values.y),
               "f"(values.z), "f"(values.w)
               : "memory");
}

}  // namespace jax_cutlass::ptx
