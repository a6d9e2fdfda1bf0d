// Thread groups: the owners of channels.
#pragma once

#include <ibchan/types.cuh>

namespace ibchan {

// Whole, consecutive warps of a one-dimensional block, with a hardware barrier of their own. Each of
// its threads has an equal copy, and no other thread uses one.
class Group {
 public:
  // The threads [first, first + size), both multiples of 32. Groups that run at once need different
  // barriers, from 1 to 15; 0 is the block's.
  __device__ Group(int first, int size, int barrier) : first_(first), size_(size), barrier_(barrier) {}

  __device__ static Group block() { return Group(0, blockDim.x, 0); }

  __device__ int size() const { return size_; }
  __device__ int rank() const { return threadIdx.x - first_; }
  __device__ int warps() const { return size_ / kWarp; }
  __device__ int warp() const { return rank() / kWarp; }
  __device__ bool leader() const { return rank() == 0; }

  // Orders what the group's threads did before it ahead of what they do after it.
  //
  // The threads of a warp must all reach the same call. The barrier that allows otherwise has trapped on an
  // H100, in a loop where the leader polled while its warp went ahead.
  __device__ void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(barrier_), "r"(size_) : "memory"); }

  // Like sync, and returns whether every thread passed true.
  __device__ bool all(bool mine) const {
    u32 result;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(result)
        : "r"(barrier_), "r"(size_), "r"(static_cast<u32>(mine))
        : "memory");
    return result != 0;
  }

 private:
  int first_, size_, barrier_;
};

}  // namespace ibchan
