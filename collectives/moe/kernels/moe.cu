// The stages of dispatch and combine. Each is a kernel, so no block ever waits for another.
#include "combine.cuh"
#include "dispatch.cuh"
#include "hop.cuh"

namespace moe = ibchan::kernels;
using moe::Args;

// Three blocks to a multiprocessor keep enough loads in flight, and leave a thread 80 registers.
#define WIDE_KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(moe::kBlockThreads, 3) name(const __grid_constant__ Args args)

WIDE_KERNEL(stage) {
  if (moe::start(args) && moe::may_begin(args)) moe::stage(args);
}

extern "C" __global__ void __launch_bounds__(moe::kBlockThreads) hop(const __grid_constant__ Args args) {
  if (moe::start(args)) moe::hop(args);
}

extern "C" __global__ void __launch_bounds__(moe::kRouteThreads) route(const __grid_constant__ Args args) {
  if (moe::start(args)) moe::route(args);
}

WIDE_KERNEL(gather) {
  if (moe::start(args)) moe::gather(args);
}

WIDE_KERNEL(weigh) {
  if (moe::start(args) && moe::may_begin(args)) moe::weigh(args);
}

WIDE_KERNEL(sum) {
  if (moe::start(args)) moe::sum(args);
}
