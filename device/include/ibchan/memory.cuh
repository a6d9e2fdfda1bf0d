// Ordered access to memory that peers, NICs and the host share.
#pragma once

#include <ibchan/types.cuh>

namespace ibchan::detail {

// The shared layouts hold addresses as integers. All are global, which spares the generic-address test.
template <class T>
__device__ inline T* at(u64 address) {
  T* p = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(p));
  return p;
}

// These have system scope unless they say otherwise: the other side may be another GPU, a NIC or the CPU.

// An acquire comes before the thread's later accesses, and those of threads that then meet it at a barrier.

__device__ inline u64 load_acquire(const u64* p) {
  u64 v;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}

__device__ inline u32 load_acquire(const u32* p) {
  u32 v;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
  return v;
}

// A relaxed access is whole, and orders nothing.

__device__ inline u32 load_relaxed(const u32* p) {
  u32 v;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
  return v;
}

__device__ inline u64 load_relaxed(const u64* p) {
  u64 v;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}

// Each word of a pair is whole, but the two may be seen apart.

__device__ inline void load_relaxed(const u64* p, u64& a, u64& b) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(p) : "memory");
}

__device__ inline void store_relaxed(u64* p, u64 a, u64 b) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(p), "l"(a), "l"(b) : "memory");
}

__device__ inline void store_relaxed(u64* p, u64 v) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}

__device__ inline void store_relaxed(u32* p, u32 v) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}

// A release comes after the thread's earlier accesses, and those of threads that met it at a barrier.

__device__ inline void store_release(u64* p, u64 v) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}

__device__ inline void store_release(u32* p, u32 v) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}

// Adds to a tally. An atomicAdd that is not known to be global would wait for its answer.
__device__ inline void add(u64* p, u64 n) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(p), "l"(n));
}

// Adds one modulo n, and returns the old value. It is a release and an acquire among the kernel's blocks.
__device__ inline u32 count_up(u32* p, u32 n) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(p), "r"(n - 1) : "memory");
  return old;
}

// A release that only other blocks of the same kernel acquire.
__device__ inline void store_release_gpu(u32* p, u32 v) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}

// Makes a release of the relaxed stores after it, and an acquire of the relaxed loads before it.
__device__ inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Whether a counter has got to want, also across a wrap.
__device__ inline bool reached(u64 counter, u64 want) { return static_cast<long long>(counter - want) >= 0; }

}  // namespace ibchan::detail
