// Stores that an NVSwitch repeats to every rank's part of a window (NVLS).
#pragma once

#include <ibchan/copy.cuh>

namespace ibchan {
namespace detail {

// The type in the instruction only sets the width: a store converts nothing.

__device__ inline void store_multicast(u64 address, uint4 v) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ inline void store_multicast(u64 address, u64 v) {
  asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(address), "l"(v) : "memory");
}

__device__ inline void store_multicast(u64 address, u32 v) {
  asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(v) : "memory");
}

// Stores the whole words of [begin, end) if both sides are aligned for them, and returns where they stop.
template <class Word>
__device__ inline u32 multicast_words(u64 address, const char* src, u32 begin, u32 end) {
  if ((address | reinterpret_cast<u64>(src)) % sizeof(Word) != 0) return begin;
  end -= (end - begin) % sizeof(Word);
  constexpr u32 kRows = 4, kRow = kWarp * sizeof(Word);
#pragma unroll 1
  for (u32 pos = begin + lane_id() * sizeof(Word); pos < end; pos += kRows * kRow) {
    Word words[kRows] = {};
#pragma unroll
    for (u32 i = 0; i < kRows; ++i) {
      if (pos + i * kRow < end) words[i] = load<Word>(src + pos + i * kRow, Cache::stream());
    }
#pragma unroll
    for (u32 i = 0; i < kRows; ++i) {
      if (pos + i * kRow < end) store_multicast(address + pos + i * kRow, words[i]);
    }
  }
  return end;
}

}  // namespace detail

// The calling warp stores src at an offset in every rank's part of a window, in units of 16, 8 and 4 bytes,
// and returns how many bytes that covered. The rest is for the caller to store to each rank: up to 3 bytes,
// or all if the addresses are odd or the window has no multicast. A signal or a flush behind it covers
// the stores.
__device__ inline u32 warp_multicast(const Window& window, u64 offset, const char* src, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  if (window.multicast == 0) return 0;
  const u64 address = window.multicast + offset;
  u32 done = detail::multicast_words<uint4>(address, src, 0, bytes);
  done = detail::multicast_words<u64>(address, src, done, bytes);
  done = detail::multicast_words<u32>(address, src, done, bytes);
  // These stores before accesses to the same memory by its ordinary address.
  asm volatile("fence.proxy.alias;" ::: "memory");
  return done;
#else
  return 0;
#endif
}

}  // namespace ibchan
