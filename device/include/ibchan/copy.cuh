// Copies by warps and groups, at any alignment. None synchronises or orders anything.
#pragma once

#include <ibchan/group.cuh>

namespace ibchan {

// Whether memory is worth keeping in L2. A slot is, until it has been read. A message, touched once, would
// only push the slots out. Any thread may make one.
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

// Starts the line at p on its way to L2. Any thread may call it.
__device__ inline void prefetch(const char* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Returns p, and hides how it was computed. Otherwise the compiler gives each row of an unrolled access its
// own loop-carried address, and spills them, where one register and constant offsets would do.
template <class T>
__device__ inline T* opaque(T* p) {
  asm volatile("" : "+l"(p));
  __builtin_assume(__isGlobal(p));
  return p;
}

// Returns the 16 bytes that start so many bytes, up to 15, into low and go on in high.
__device__ inline uint4 shifted(uint4 low, uint4 high, u32 bytes) {
  u32 w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  // Registers have no index, so whole ones move in two steps.
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
  const u32 bits = 8 * bytes;  // The funnel shift takes it modulo 32.
  return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
          __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
}

// How far p lies beyond a multiple of 16.
__device__ inline u32 misalignment(const char* p) { return reinterpret_cast<u64>(p) % sizeof(uint4); }

// What a warp copies with all its loads in flight at once.
constexpr u32 kCopyBytes = 4096;

namespace detail {

// A row is a 16-byte word for each lane.
constexpr u32 kRowBytes = kWarp * sizeof(uint4);
constexpr int kCopyWords = kCopyBytes / kRowBytes;

// Copies [0, end) between aligned addresses, where end is aligned too.
template <class Targets>
__device__ inline void copy_words(const char* src, Cache cache, u32 end, Targets targets) {
#pragma unroll 1
  for (u32 pos = lane_id() * sizeof(uint4); pos < end; pos += kCopyBytes) {
    const u32 left = end - pos;
    const char* from = opaque(src + pos);
    uint4 words[kCopyWords] = {};
#pragma unroll
    for (int i = 0; i < kCopyWords; ++i) {
      if (i * kRowBytes < left) words[i] = load<uint4>(from + i * kRowBytes, cache);
    }
    targets([&](char* dst, Cache dst_cache) {
      char* to = opaque(dst + pos);
#pragma unroll
      for (int i = 0; i < kCopyWords; ++i) {
        if (i * kRowBytes < left) store(to + i * kRowBytes, words[i], dst_cache);
      }
    });
  }
}

// Copies between any addresses, except for up to 15 bytes at the start and 31 at the end. Loads and stores
// are still aligned words: a lane stores the end of its own word together with the start of the next lane's.
template <class Targets>
__device__ inline void copy_shifted(const char* src, Cache cache, u32 bytes, Targets targets) {
  constexpr int kRows = 4;
  const u32 before = misalignment(src), end = (before + bytes) / sizeof(uint4) * sizeof(uint4);
#pragma unroll 1
  for (u32 first = 0; first + sizeof(uint4) < end; first += kRows * kRowBytes) {
    const u32 pos = first + lane_id() * sizeof(uint4);
    const char* from = opaque(src - before + pos);
    // Of the last row, only lane 0's word is needed.
    uint4 words[kRows + 1] = {};
#pragma unroll
    for (int i = 0; i <= kRows; ++i) {
      if (pos + i * kRowBytes < end && (i < kRows || lane_id() == 0))
        words[i] = load<uint4>(from + i * kRowBytes, cache);
    }
    targets([&](char* dst, Cache dst_cache) {
      const u32 shift = (before - misalignment(dst)) % sizeof(uint4);
      char* to = opaque(dst - before + pos + shift);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        uint4 next = lane_id() == 0 ? words[i + 1] : words[i];
        const auto from_next_lane = [](u32 v) { return __shfl_sync(kAllLanes, v, lane_id() + 1); };
        next = {from_next_lane(next.x), from_next_lane(next.y), from_next_lane(next.z),
                from_next_lane(next.w)};
        const u32 at = pos + i * kRowBytes;
        if (at + shift >= before && at + sizeof(uint4) < end)
          store(to + i * kRowBytes, shifted(words[i], next, shift), dst_cache);
      }
    });
  }
}

// The first 16 bytes of a copy and the last 32, which go one by one, whether or not words have copied some
// of them. If they are loaded ahead of the words, the two waits overlap.
class Edges {
 public:
  __device__ Edges(const char* src, Cache cache, u32 bytes) : bytes_(bytes) {
    if (has_head()) head_ = load<unsigned char>(src + lane_id(), cache);
    if (has_tail()) tail_ = load<unsigned char>(src + (bytes - 1 - lane_id()), cache);
  }

  template <class Targets>
  __device__ void write(Targets targets) const {
    targets([&](char* dst, Cache cache) {
      if (has_head()) store(dst + lane_id(), head_, cache);
      if (has_tail()) store(dst + (bytes_ - 1 - lane_id()), tail_, cache);
    });
  }

 private:
  __device__ bool has_tail() const { return lane_id() < bytes_; }
  __device__ bool has_head() const { return has_tail() && lane_id() < sizeof(uint4); }

  const u32 bytes_;
  unsigned char head_ = 0, tail_ = 0;
};

// Copies any number of bytes between aligned addresses.
template <class Targets>
__device__ inline void copy_aligned(const char* src, Cache cache, u32 bytes, Targets targets) {
  copy_words(src, cache, bytes - bytes % sizeof(uint4), targets);
  if (bytes % sizeof(uint4) != 0) Edges(src, cache, bytes).write(targets);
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
// for each. If any is not 16-byte aligned, as slots are, `other` must not be either.
template <class Targets>
__device__ inline void warp_broadcast(const char* src, Cache cache, u32 bytes, const char* other,
                                      Targets targets) {
  if ((misalignment(src) | misalignment(other)) == 0) return detail::copy_aligned(src, cache, bytes, targets);
  const detail::Edges edges(src, cache, bytes);
  detail::copy_shifted(src, cache, bytes, targets);
  edges.write(targets);
}

// The calling warp copies between ranges that do not overlap.
__device__ inline void warp_copy(char* dst, Cache dst_cache, const char* src, Cache src_cache, u32 bytes) {
  warp_broadcast(src, src_cache, bytes, dst, detail::OneTarget{dst, dst_cache});
}

// All threads of the group copy between ranges that do not overlap.
__device__ inline void copy(Group group, char* dst, Cache dst_cache, const char* src, Cache src_cache,
                            u64 bytes) {
  for (u64 pos = u64{kCopyBytes} * group.warp(); pos < bytes; pos += u64{kCopyBytes} * group.warps()) {
    warp_copy(dst + pos, dst_cache, src + pos, src_cache, min(bytes - pos, u64{kCopyBytes}));
  }
}

__device__ inline void copy(Group group, char* dst, const char* src, u64 bytes) {
  copy(group, dst, Cache::keep(), src, Cache::keep(), bytes);
}

}  // namespace ibchan
