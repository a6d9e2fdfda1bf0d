// Loads and stores at any alignment, which shared memory turns into aligned words. A narrow access would cost
// L2 as much as a wide one.
#pragma once

#include "kernel.cuh"

namespace ibchan::kernels {

constexpr u32 kRowBytes = kWarp * sizeof(uint4);

// The calling warp starts to copy the aligned words that hold some bytes to shared memory. It reads nothing
// beyond those bytes.
__device__ inline void stage_in(uint4* stage, const char* src, u64 policy, u32 bytes) {
  const u32 before = misalignment(src), end = before + bytes;
#pragma unroll 1
  for (u32 pos = lane_id() * sizeof(uint4); pos < end; pos += kRowBytes) {
    const u32 shared = __cvta_generic_to_shared(stage) + pos;
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared),
                 "l"(src - before + pos), "r"(min(end - pos, u32{sizeof(uint4)})), "l"(policy)
                 : "memory");
  }
}

// Waits for all that the calling warp has begun to stage in.
__device__ inline void await_stages() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();  // Each lane's copies before the others' reads.
}

// The calling warp writes the first bytes of shared memory to any address, in aligned words but for the
// edges.
__device__ inline void stage_out(char* dst, Cache cache, const uint4* stage, u32 bytes) {
  const u32 head = min(-misalignment(dst) % u32{sizeof(uint4)}, bytes),
            words = (bytes - head) / sizeof(uint4);
#pragma unroll 1
  for (u32 i = lane_id(); i < words; i += kWarp)
    store(dst + head + i * sizeof(uint4), shifted(stage[i], stage[i + 1], head), cache);
  const u32 edge = lane_id() < head ? lane_id() : lane_id() + words * sizeof(uint4);
  if (edge < bytes) store(dst + edge, reinterpret_cast<const unsigned char*>(stage)[edge], cache);
}

}  // namespace ibchan::kernels
