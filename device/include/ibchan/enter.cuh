// The start of a kernel that may be launched early.
#pragma once

#include <ibchan/memory.cuh>

namespace ibchan {

// Counts the block as started, and waits until the kernels before this one have ended and their writes are
// visible. If a launch is Early, every thread must call it before it touches buffers or channels.
__device__ inline void enter(const Comm& comm) {
  if (threadIdx.x == 0) atomicAdd(&detail::at<ibchan_state>(comm.state)->blocks, 1);
#if __CUDA_ARCH__ >= 900
  // The earlier kernels' writes before this one's accesses.
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel start early, once some thread of each block has called this or all have
// ended. Where ranks share a GPU, that kernel could keep out the peers' blocks, so call it only once those
// have started.
__device__ inline void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ibchan
