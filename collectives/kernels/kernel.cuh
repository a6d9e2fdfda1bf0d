// What the collectives' kernels take for granted of the GPU.
#pragma once

namespace ibchan::kernels {

constexpr int kCacheLine = 128;

// Begins the definition of a kernel, which has its multiprocessor's registers to itself.
#define IBCHAN_KERNEL(name, threads, Args) \
  extern "C" __global__ __launch_bounds__(threads, 1) void name(const __grid_constant__ Args args)

}  // namespace ibchan::kernels
