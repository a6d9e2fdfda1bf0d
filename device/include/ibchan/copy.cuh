// Copies by warps and groups, at any alignment. None synchronises or orders anything.
#pragma once

#include <ibchan/group.cuh>

namespace ibchan {

// Whether memory is worth keeping in L2. Rings are; a message, touched once, would only push them out. Any
// thread may make one.
struct Cache {
  u64 policy;  // The operand of an instruction with .L2::cache_hint.

  __device__ static Cache keep() {
    Cache c;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(c.policy));
    return c;
  }

  __device__ static Cache stream() {
    Cache c;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(c.policy));
    return c;
  }
};

// One thread's access to an aligned T, an integer, a float or a vector of them. It bypasses L1. Only a uint4
// heeds the hint: the narrow ones move little.

template <class T>
__device__ inline T load(const char* p, Cache) {
  return __ldcg(reinterpret_cast<const T*>(p));
}

template <>
__device__ inline uint4 load(const char* p, Cache cache) {
  uint4 v;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p), "l"(cache.policy)
               : "memory");
  return v;
}

template <class T>
__device__ inline void store(char* p, T v, Cache) {
  __stcg(reinterpret_cast<T*>(p), v);
}

__device__ inline void store(char* p, uint4 v, Cache cache) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(p), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w), "l"(cache.policy)
               : "memory");
}

// Returns p, and hides how it was computed. Otherwise the compiler gives each row of an unrolled access its
// own loop-carried address, and spills them, where one register and constant offsets would do.
template <class T>
__device__ inline T* opaque(T* p) {
  asm volatile("" : "+l"(p));
  __builtin_assume(__isGlobal(p));
  return p;
}

// What a warp copies with all its loads in flight at once.
constexpr u32 kCopyBytes = 4096;

namespace detail {

constexpr int kCopyWords = kCopyBytes / (kWarp * sizeof(uint4));

// Copies the whole words of [begin, end), and returns where they stop.
template <class Word, class Targets>
__device__ inline u32 copy_words(const char* src, Cache cache, u32 begin, u32 end, Targets targets) {
  constexpr u32 kRow = kWarp * sizeof(Word);
  end -= (end - begin) % sizeof(Word);
#pragma unroll 1
  for (u32 pos = begin + lane_id() * sizeof(Word); pos < end; pos += kCopyWords * kRow) {
    const u32 left = end - pos;
    const char* from = opaque(src + pos);
    Word words[kCopyWords] = {};
#pragma unroll
    for (int i = 0; i < kCopyWords; ++i) {
      if (i * kRow < left) words[i] = load<Word>(from + i * kRow, cache);
    }
    targets([&](char* dst, Cache dst_cache) {
      char* to = opaque(dst + pos);
#pragma unroll
      for (int i = 0; i < kCopyWords; ++i) {
        if (i * kRow < left) store(to + i * kRow, words[i], dst_cache);
      }
    });
  }
  return end;
}

// Not a generic lambda, which NVRTC takes for host code unless it has -default-device.
struct OneTarget {
  char* dst;
  Cache cache;

  template <class Write>
  __device__ void operator()(Write write) const {
    write(dst, cache);
  }
};

}  // namespace detail

// The calling warp reads src once and writes it to several places: targets(write) calls write(dst, cache)
// for each. Apart from `other`, they must be 16-byte aligned, as slots are.
template <class Targets>
__device__ inline void warp_broadcast(const char* src, Cache cache, u32 bytes, const char* other,
                                      Targets targets) {
  const u64 bits = reinterpret_cast<u64>(src) | reinterpret_cast<u64>(other);
  u32 done = 0;
  if (bits % sizeof(uint4) == 0) {
    done = detail::copy_words<uint4>(src, cache, 0, bytes, targets);
  } else if (bits % sizeof(u32) == 0) {
    done = detail::copy_words<u32>(src, cache, 0, bytes, targets);
  }
  detail::copy_words<unsigned char>(src, cache, done, bytes, targets);
}

// The calling warp copies between ranges that do not overlap.
__device__ inline void warp_copy(char* dst, Cache dst_cache, const char* src, Cache src_cache, u32 bytes) {
  warp_broadcast(src, src_cache, bytes, dst, detail::OneTarget{dst, dst_cache});
}

// All threads of the group copy between ranges that do not overlap.
__device__ inline void copy(Group group, char* dst, const char* src, u64 bytes) {
  for (u64 pos = u64{kCopyBytes} * group.warp(); pos < bytes; pos += u64{kCopyBytes} * group.warps()) {
    warp_copy(dst + pos, Cache::keep(), src + pos, Cache::keep(), min(bytes - pos, u64{kCopyBytes}));
  }
}

}  // namespace ibchan
