// Allreduce, residual add and RMSNorm in one kernel. A block takes whole tokens.
//
// This file and those that it includes use only the promised device API.
#include "ll.cuh"
#include "simple.cuh"

namespace ibchan::kernels {

// Three ranks have the most reducers.
constexpr int kOneShotWarps = kMostWorkers + 1,
              kTwoShotWarps = kOneShotWarps + (kMostWorkers * kRows + 2) / 3;

#define KERNEL(name, warps) \
  extern "C" __global__ __launch_bounds__((warps) * kWarp, 1) void name(const __grid_constant__ Args args)

#define KERNELS(type, Element)                                                       \
  KERNEL(one_shot_##type, kOneShotWarps) { by_ll<Element, OneShot<Element>>(args); } \
  KERNEL(two_shot_##type, kTwoShotWarps) { by_ll<Element, TwoShot<Element>>(args); } \
  KERNEL(simple_##type, kMostWorkers) { by_channels<Element>(args); }

KERNELS(bfloat16, BFloat16)
KERNELS(float16, Float16)
KERNELS(float32, Float32)

}  // namespace ibchan::kernels
