// Arithmetic on words of 16 bytes, for each type of element. All of it rounds to nearest even, keeps
// denormals, and gives a NaN every bit but the sign, as the host does.
#pragma once

#include "../../kernels/bfloat16.cuh"
#include "layout.cuh"

namespace ibchan::kernels {

// Each type says how to treat the elements in 32 bits. Float32 has over twice the precision of the narrow
// types, so to add in those gives what adding in float32 and rounding would.

struct Float32 {
  static constexpr int kPerPart = 1;
  __device__ static void widen(u32 part, float* x) { x[0] = __uint_as_float(part); }
  __device__ static u32 narrow(const float* x) { return __float_as_uint(x[0]); }
  __device__ static u32 add(u32 a, u32 b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); }
};

struct BFloat16 {
  static constexpr int kPerPart = 2;

  __device__ static void widen(u32 part, float* x) {
    x[0] = bfloat16::widen_low(part);
    x[1] = bfloat16::widen_high(part);
  }

  __device__ static u32 narrow(const float* x) { return bfloat16::narrow(x[0], x[1]); }
  __device__ static u32 add(u32 a, u32 b) { return bfloat16::add_pairs(a, b); }
};

struct Float16 {
  static constexpr int kPerPart = 2;

  __device__ static void widen(u32 part, float* x) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(x[0]), "=f"(x[1])
        : "r"(part));
  }

  __device__ static u32 narrow(const float* x) {
    u32 part;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(part) : "f"(x[0]), "f"(x[1]));
    return part;
  }

  __device__ static u32 add(u32 a, u32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

template <class Element>
__device__ inline uint4 add_words(uint4 a, uint4 b) {
  return {Element::add(a.x, b.x), Element::add(a.y, b.y), Element::add(a.z, b.z), Element::add(a.w, b.w)};
}

// The elements of a word in float32.
template <class Element>
struct Wide {
  static constexpr int kStep = Element::kPerPart, kCount = 4 * kStep;
  float x[kCount];

  __device__ explicit Wide(uint4 word) {
    const u32 parts[] = {word.x, word.y, word.z, word.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) Element::widen(parts[i], x + i * kStep);
  }

  __device__ void add(uint4 word) {
    const Wide other(word);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] += other.x[i];
  }

  __device__ uint4 narrow() const {
    return {Element::narrow(x), Element::narrow(x + kStep), Element::narrow(x + 2 * kStep),
            Element::narrow(x + 3 * kStep)};
  }
};

}  // namespace ibchan::kernels
