// The fanout rings: see fanout.go.
#pragma once

#include "kernel.cuh"

namespace ibchan::kernels {

// Returns the first slot of a rank's ring for one of the channels of this block's copy of the plan.
__device__ inline u64 fanout_ring(const Job& job, u32 rank, u32 channel) {
  const u64 ring_bytes = job.comm.depth * job.comm.slot_bytes;
  return job.fanout_rings[rank] + (blockIdx.x * job.channels + channel) * ring_bytes;
}

// Each call starts at the ring's first slot, where peers may still be reading an earlier call's tile. So one
// warp waits for them, a lane to a peer. If it gives up, the communicator has failed, and no step begins.
__device__ __noinline__ void await_fanout_ring(const Job& job) {
  if (lane_id() >= job.comm.size || lane_id() == job.comm.rank) return;
  detail::SendCursor cursor(job.comm);
  cursor.open(lane_id(), blockIdx.x * job.channels + job.fanout_channel);
  cursor.wait_for_all_credits();
}

}  // namespace ibchan::kernels
