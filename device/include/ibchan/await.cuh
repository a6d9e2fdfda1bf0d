// Waits that end: each watches the communicator's error word, its peer's presence and the deadline.
#pragma once

#include <ibchan/memory.cuh>

namespace ibchan {

// Whether a kernel of this communicator has met or heard of an error. The answer stays true for good.
// Any thread may ask.
__device__ inline bool failed(const Comm& comm) {
  return detail::load_relaxed(&detail::at<ibchan_state>(comm.state)->failed) != 0;
}

namespace detail {

struct Place {
  int peer;
  int channel;
};

__device__ inline ibchan_tally* tally(const Comm& comm, Place place) {
  return at<ibchan_tally>(comm.state + sizeof(ibchan_state)) +
         (place.peer * (comm.channels + 1) + place.channel + 1);
}

__device__ inline void count(const Comm& comm, Place place, u64 bytes, u64 posts) {
  ibchan_tally* t = tally(comm, place);
  add(&t->bytes, bytes);
  add(&t->posts, posts);
}

// A peer has a column for each channel and direction, and two more that carry fingerprints. This is the
// endpoint of a column's first virtual channel, which the others follow.
__device__ inline ibchan_endpoint* endpoint(const Comm& comm, u32 peer, u32 column) {
  return at<ibchan_endpoint>(comm.endpoints) + (u64{2 * comm.channels + 2} * peer + column) * IBCHAN_VCS;
}

constexpr u32 kToPeer = 0, kFromPeer = 1;

__device__ inline ibchan_endpoint* fingerprint_endpoint(const Comm& comm, u32 peer, u32 direction) {
  return endpoint(comm, peer, 2 * comm.channels + direction);
}

// A fault that the host, or another thread, has found.
constexpr u32 kHeard = ~0u;

// Fails the communicator. The first thread to do so calls explain(status) and tells the host. If the host
// asks for it, that thread then keeps the kernel from ending, and so holds up the stream.
template <class Explain>
__device__ inline void fail(const Comm& comm, u32 fault, Place place, Explain explain) {
  if (atomicExch(&at<ibchan_state>(comm.state)->failed, 1) != 0) return;
  ibchan_status* status = at<ibchan_status>(comm.status);
  if (fault != kHeard) {
    status->peer = place.peer;
    status->channel = place.channel;
    explain(*status);
    store_release(&status->fault, fault);  // The record before the code that announces it.
  }
  while (load_relaxed(&status->hold) != 0) __nanosleep(100'000);
}

// What is seldom run is out of line, and takes what it needs of a Comm by value: a short call spends most of
// its time fetching instructions.

__device__ __noinline__ inline void fail(u64 state, u64 status, u32 fault, Place place, u32 awaited) {
  fail(Comm{0, state, 0, status}, fault, place, [=](ibchan_status& s) { s.awaited = awaited; });
}

__device__ inline void fail(const Comm& comm, u32 fault, Place place) {
  fail(comm.state, comm.status, fault, place, 0);
}

__device__ inline u64 nanoseconds() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// Waits count time in ticks of about a millisecond, which take one register.
constexpr u32 kTickShift = 20;

// When a wait first looked at the clock, and why it must end, if it must.
struct Patience {
  u32 start;
  u32 fault;
};

// Numbers the word in which the host is told of a long wait.
__device__ inline u32 stall_of(const Comm& comm, int peer, u32 awaited) {
  const u32 kind = awaited == IBCHAN_AWAITED_CALL         ? IBCHAN_STALL_CALL
                   : awaited == IBCHAN_AWAITED_COMPLETION ? IBCHAN_STALL_NIC
                   : comm.vc == IBCHAN_VC_COLLECTIVE      ? IBCHAN_STALL_DATA
                                                          : IBCHAN_STALL_MESSAGE;
  return peer * IBCHAN_STALLS + kind;
}

// Tells the host of a long wait, and returns the fault if the host has found that it cannot end.
__device__ __noinline__ inline u32 report_stall(u64 state_at, u64 status_at, u32 stall, u32 waited) {
  const ibchan_log_entry* last = &at<ibchan_state>(state_at)->last;
  const u32 sequence = load_relaxed(&last->call.sequence);
  ibchan_status* host = at<ibchan_status>(status_at);
  // The host cannot read the last call for itself, since its copy might queue behind this kernel.
  ibchan_peer_status* peer = reinterpret_cast<ibchan_peer_status*>(host + 1) + stall / IBCHAN_STALLS;
  if (load_relaxed(&peer->stalled[stall % IBCHAN_STALLS]) == 0) {
    u32* entry = reinterpret_cast<u32*>(host->log.entries + sequence % IBCHAN_LOGGED_CALLS);
#pragma unroll
    for (u32 i = 0; i < sizeof *last / sizeof(u32); ++i)
      store_relaxed(entry + i, load_relaxed(reinterpret_cast<const u32*>(last) + i));
    store_relaxed(&host->log.latest, sequence);
    store_release(&peer->stalled[stall % IBCHAN_STALLS], waited);  // The log before the report.
  }
  // The acquires put what the peer has delivered before the wait's last poll.
  const bool ahead = stall % IBCHAN_STALLS == IBCHAN_STALL_MESSAGE && load_acquire(&peer->ahead) != 0 &&
                     load_acquire(&peer->sequence) == sequence + 1;
  return ahead ? u32{IBCHAN_FAULT_PEER_AHEAD} : 0;
}

// Returns the fault if the communicator has failed or the peer has left.
__device__ __noinline__ inline u32 look_for_fault(u64 state, u64 status, u32 peer) {
  const ibchan_status* host = at<ibchan_status>(status);
  ibchan_state* own = at<ibchan_state>(state);
  if (load_relaxed(&own->failed) != 0) return kHeard;
  // Reads of the host's memory go one by one, and a thousand waits would queue for long after their data had
  // come. So only one reads in each 65 us, and the others hear of a fault from it.
  const u32 now = nanoseconds() >> 16;
  if (atomicExch(&own->looked[peer % (sizeof own->looked / sizeof now)], now) == now) return 0;
  if (load_relaxed(&host->failed) != 0) return kHeard;
  // The acquire puts what the peer delivered before it left before the wait's last poll.
  const bool gone = load_acquire(&reinterpret_cast<const ibchan_peer_status*>(host + 1)[peer].gone) != 0;
  return gone ? u32{IBCHAN_FAULT_PEER_LEFT} : 0;
}

// Decides whether a wait must end. Its two halves are apart, because every register that a function takes is
// one that its callers lose.
__device__ inline Patience review(u64 state, u64 status, u64 timeout_nanos, u32 stall, u32 start) {
  if (const u32 fault = look_for_fault(state, status, stall / IBCHAN_STALLS)) return {start, fault};
  const u32 now = nanoseconds() >> kTickShift;
  if (start == 0 || static_cast<int>(now - start) < 0) start = now;
  if (now - start > (timeout_nanos >> kTickShift) + 1) return {start, IBCHAN_FAULT_TIMEOUT};
  const u32 waited = (now - start) >> (IBCHAN_STALL_SHIFT - kTickShift);
  return {start, waited == 0 ? 0 : report_stall(state, status, stall, waited)};
}

// Fails the communicator if the host has, since a peer that aborts may overwrite its buffers after its last
// signal. So many threads of a launch each call this behind some of its reads of those. Only the last of them
// asks the host, for the reason above.
__device__ inline bool heed_host(const Comm& comm, u32 callers) {
  if (count_up(&at<ibchan_state>(comm.state)->readers, callers) + 1 != callers) return true;
  if (load_relaxed(&at<ibchan_status>(comm.status)->failed) == 0) return true;
  fail(comm, kHeard, {-1, -1});
  return false;
}

// Waits until done() is true.
template <class Done>
__device__ inline bool await(const Comm& comm, Place place, u32 awaited, Done done) {
  // The host's flags are a microsecond away, so they are read seldom.
  constexpr u32 kPollsPerCheck = 128;
  Patience patience = {};
#pragma unroll 1
  for (u32 polls = 1;; ++polls) {
    if (done()) return true;
    if (patience.fault != 0) break;  // Only after one more poll: a peer may deliver and then leave.
    if (polls % kPollsPerCheck != 0) continue;
    if (polls == kPollsPerCheck) add(&tally(comm, place)->stalls, 1);
    patience = review(comm.state, comm.status, comm.timeout_nanos, stall_of(comm, place.peer, awaited),
                      patience.start);
  }
  fail(comm.state, comm.status, patience.fault, place, awaited);  // Only the first failure counts.
  return false;
}

}  // namespace detail
}  // namespace ibchan
