// Conversions of the eight bfloat16 in a word. They round as host_values.go does.
#pragma once

#include <cuda_fp8.h>

#include "../../kernels/bfloat16.cuh"
#include "layout.cuh"

namespace ibchan::kernels {

constexpr int kWordValues = kWordBytes / 2;

struct Values {
  float at[kWordValues];
};

__device__ inline Values widen(uint4 word) {
  const u32 pairs[] = {word.x, word.y, word.z, word.w};
  Values v;
#pragma unroll
  for (int i = 0; i < kWordValues; ++i) {
    v.at[i] = i % 2 == 0 ? bfloat16::widen_low(pairs[i / 2]) : bfloat16::widen_high(pairs[i / 2]);
  }
  return v;
}

__device__ inline uint4 narrow(const Values& v) {
  const auto pair = [&](int i) { return bfloat16::narrow(v.at[i], v.at[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

constexpr int kGroupLanes = kScaleGroup / kWordValues;

// The whole warp calls this, and each kGroupLanes lanes in a row have the values of one group.
__device__ inline uint2 quantize(const Values& v, float& scale) {
  constexpr float kLargestFP8 = 448, kLeastMagnitude = 1e-4f;
  float largest = kLeastMagnitude;
#pragma unroll
  for (float x : v.at) largest = fmaxf(largest, fabsf(x));
#pragma unroll
  for (int d = 1; d < kGroupLanes; d *= 2) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, d));
  scale = largest / kLargestFP8;
  const float factor = kLargestFP8 / largest;
  const auto pair = [&](int i) -> u32 {
    return __nv_cvt_float2_to_fp8x2({v.at[i] * factor, v.at[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

}  // namespace ibchan::kernels
