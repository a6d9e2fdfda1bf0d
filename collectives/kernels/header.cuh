// The header of a message, whose first word is the message's length.
#pragma once

#include "kernel.cuh"

namespace ibchan::kernels {

static_assert(kHeaderBytes == sizeof(uint4), "what follows a header is aligned for the widest copy");

// Reports whether the peer's transfer has the length of this rank's, and otherwise fails the communicator.
__device__ inline bool check_header(const Comm& comm, int peer, const char* slot, u64 mine) {
  const u64 theirs = load<u64>(slot, Cache::keep());
  if (theirs == mine) return true;
  detail::fail(comm, IBCHAN_FAULT_MISMATCH, {peer, 0}, [&](ibchan_status& status) {
    detail::count_bytes(status.mine, mine);
    detail::count_bytes(status.theirs, theirs);
  });
  return false;
}

}  // namespace ibchan::kernels
