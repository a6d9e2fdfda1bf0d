// For kernels that load and store in their peers' windows, by a protocol of their own.
#pragma once

#include <ibchan/await.cuh>

namespace ibchan {

// A rank's part of a window, if this GPU has it mapped, and otherwise null. Any thread may call it, even
// before enter. Signals order accesses to the part as they do puts.
__device__ inline char* mapped_data(const Comm& comm, const Window& window, int rank) {
  if (static_cast<u32>(rank) >= comm.size) return nullptr;
  const ibchan_endpoint* link = detail::endpoint(comm, rank, 0);
  const bool mapped = rank == comm.rank || (link->lanes != 0 && link->queue == 0);
  return mapped ? detail::at<char>(detail::at<u64>(window.addrs)[rank]) : nullptr;
}

// Calls done() until it returns true, for something that a peer is to write. Like every wait, it gives up
// and returns false if the communicator fails, the peer leaves or the deadline passes. Any thread may call
// it. It orders no memory, so done() must load with system scope.
template <class Done>
__device__ inline bool poll_until(const Comm& comm, int peer, Done done) {
  if (static_cast<u32>(peer) < comm.size) return detail::await(comm, {peer, 0}, IBCHAN_AWAITED_DATA, done);
  detail::fail(comm, IBCHAN_FAULT_RANGE, {peer, 0});
  return false;
}

}  // namespace ibchan
