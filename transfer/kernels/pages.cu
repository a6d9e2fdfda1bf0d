// Copies scattered pages between GPUs, and holds a stream until a request is done.
#include <ibchan/await.cuh>
#include <ibchan/copy.cuh>

#include "layout.cuh"

using ibchan::u64;
using ibchan::detail::at;

// Each block copies one run. The list is in host memory, so a block fetches its entry with a single read.
extern "C" __global__ void copy_runs(const u64* list) {
  constexpr int kWords = sizeof(ibchan::kernels::Run) / sizeof(u64);
  __shared__ ibchan::kernels::Run run;
  if (threadIdx.x < kWords)
    reinterpret_cast<u64*>(&run)[threadIdx.x] = list[blockIdx.x * kWords + threadIdx.x];
  __syncthreads();
  ibchan::copy(ibchan::Group::block(), at<char>(run.dst), at<const char>(run.src), run.bytes);
}

// One thread runs this. It has no deadline, since the work behind it would then read missing pages.
extern "C" __global__ void hold_stream(const ibchan::kernels::Hold* hold) {
  while (ibchan::detail::load_acquire(&hold->released) == 0) __nanosleep(500);
}
