// Arithmetic on the two bfloat16 in 32 bits. It rounds to nearest even, and gives a NaN every bit but the
// sign.
//
// This file needs no package's layout, so the kernels of every package can include it.
#pragma once

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels::bfloat16 {

__device__ inline float widen_low(u32 pair) { return __uint_as_float(pair << 16); }
__device__ inline float widen_high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ inline u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u32 add_pairs(u32 a, u32 b) {
  constexpr u32 kOnes = 0x3f803f80;  // sm_80 has no plain addition.
  asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(kOnes));
  return a;
}

}  // namespace ibchan::kernels::bfloat16
