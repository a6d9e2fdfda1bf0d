// Waits that end: each watches the communicator's error word, its peer's presence and the deadline.
#pragma once

#include <ibchan/memory.cuh>

namespace ibchan {

// Whether a kernel of this communicator has met or heard of an error. The answer stays true for good.
__device__ inline bool failed(const Comm& comm) {
  return detail::load_relaxed(&detail::at<ibchan_state>(comm.state)->failed) != 0;
}

namespace detail {

struct Place {
  int peer;
  int channel;
};

// Fails the communicator. The first thread to do so calls explain(status) and tells the host.
template <class Explain>
__device__ inline void fail(const Comm& comm, u32 fault, Place place, Explain explain) {
  if (atomicExch(&at<ibchan_state>(comm.state)->failed, 1) != 0) return;
  ibchan_status* status = at<ibchan_status>(comm.status);
  status->peer = place.peer;
  status->channel = place.channel;
  explain(*status);
  store_release(&status->fault, fault);  // The record before the code that announces it.
}

__device__ inline void fail(const Comm& comm, u32 fault, Place place) {
  fail(comm, fault, place, [](ibchan_status&) {});
}

__device__ inline u64 nanoseconds() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// Waits until done() is true.
template <class Done>
__device__ inline bool await(const Comm& comm, Place place, u32 awaited, Done done) {
  // The host's flags are a microsecond away, so they are read seldom.
  constexpr u32 kPollsPerCheck = 128;
  u64 start = 0;
  u32 fault = 0;
#pragma unroll 1
  for (u32 polls = 1;; ++polls) {
    if (done()) return true;
    if (fault != 0) break;  // Only after one more poll: a peer may deliver and then leave.
    if (polls % kPollsPerCheck != 0) continue;

    if (failed(comm)) return false;
    const ibchan_status* status = at<ibchan_status>(comm.status);
    if (load_relaxed(&status->failed) != 0) {
      atomicExch(&at<ibchan_state>(comm.state)->failed, 1);
      return false;
    }
    const u64 now = nanoseconds();
    if (start == 0 || now < start) start = now;
    if (now - start > comm.timeout_nanos) fault = IBCHAN_FAULT_TIMEOUT;
    if (load_acquire(reinterpret_cast<const u32*>(status + 1) + place.peer) != 0)
      fault = IBCHAN_FAULT_PEER_LEFT;
  }
  fail(comm, fault, place, [=](ibchan_status& status) { status.awaited = awaited; });
  return false;
}

}  // namespace detail
}  // namespace ibchan
