// Ordered access to memory that peers, NICs and the host share.
#pragma once

#include <ibchan/layout.h>

namespace ibchan {

using u32 = unsigned int;
using u64 = unsigned long long;

using Comm = ibchan_comm;
using Window = ibchan_window;
using Fingerprint = ibchan_fingerprint;

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

__device__ inline int lane_id() { return threadIdx.x % kWarp; }

namespace detail {

// The shared layouts hold addresses as integers. All are global, which spares the generic-address test.
template <class T>
__device__ inline T* at(u64 address) {
  T* p = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(p));
  return p;
}

// All of these have system scope, since the other side may be another GPU, a NIC or the CPU.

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

// Also orders the accesses of threads that met this one at a barrier before it.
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

// For other blocks of the same kernel.
__device__ inline void store_release_gpu(u32* p, u32 v) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}

// Orders only earlier loads, as store_release would. A load that is complete for this GPU has its value and
// cannot see a later store from anywhere, so the far dearer system fence would add nothing.
__device__ inline void store_after_loads(u64* p, u64 v) {
  asm volatile("fence.acq_rel.gpu; st.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}

__device__ inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Whether a counter has got to want, also across a wrap.
__device__ inline bool reached(u64 counter, u64 want) { return static_cast<long long>(counter - want) >= 0; }

}  // namespace detail
}  // namespace ibchan
