// The check that ranks are making the same collective call.
#pragma once

#include <ibchan/fingerprint.cuh>
#include <ibchan/group.cuh>

namespace ibchan {
namespace detail {

// Makes a fingerprint count bytes, in place of elements of a type.
__device__ inline void count_bytes(Fingerprint& f, u64 bytes) {
  constexpr u64 kBytes = 0x7365747962;  // "bytes"
  f.count = bytes;
  f.type = kBytes;
}

// Returns what ranks compare of a kernel's argument. Only its count and type can differ.
__device__ inline Fingerprint as_compared(Fingerprint call) {
  const u64 width = call.count >> IBCHAN_COUNT_BITS;
  if (width != 0) count_bytes(call, (call.count - (width << IBCHAN_COUNT_BITS)) * width);
  return call;
}

// One call's comparison with those of other ranks: announce, begin and verify. A whole warp makes each call.
//
// kMapped is for up to 32 peers that are all mapped. It leaves out the code for a NIC, which a short call
// would have to fetch.
template <bool kMapped = false>
class Comparison {
 public:
  __device__ Comparison(const Comm& comm, const Fingerprint& call)
      : comm_(comm), sent_(as_compared(call)), history_(state().history) {
    sent_.sequence = state().last.call.sequence + 1;
    sent_.layout += history_;
  }

  // Notes that the call has begun.
  __device__ ibchan_log_entry begin() const {
    ibchan_log_entry entry = {sent_, comm_.vc == IBCHAN_VC_COLLECTIVE, 0};
    entry.call.layout -= history_;
    u32 words[sizeof entry / sizeof(u32) - 1];
    memcpy(words, &entry, sizeof words);
#pragma unroll
    for (u32 word : words) entry.checksum = entry.checksum * IBCHAN_HASH_FACTOR + word;
    __syncwarp();  // All lanes have read the state that this rewrites.
    if (lane_id() == 0) {
      state().history = history_ * IBCHAN_HASH_FACTOR + entry.checksum;
      state().last = entry;
    }
    return entry;
  }

  // These take peer(0) to peer(count - 1), among which this rank stands for none.

  template <class Peer>
  __device__ bool announce(u32 count, Peer peer) const {
    return each<FingerprintSender>(count, peer, [&](auto& to) { return to.announce(sent_); });
  }

  template <class Peer>
  __device__ bool verify(u32 count, Peer peer) const {
    return each<FingerprintReceiver>(count, peer,
                                     [&](auto& from) { return from.template verify<kMapped>(sent_); });
  }

  template <class Peer>
  __device__ bool swap(u32 count, Peer peer) const {
    if (!announce(count, peer)) return false;
    begin();
    return verify(count, peer);
  }

 private:
  __device__ ibchan_state& state() const { return *at<ibchan_state>(comm_.state); }

  // The vote at the end keeps a lane from waiting for a peer before the others have announced.
  template <class Cursor, class Peer, class Step>
  __device__ bool each(u32 count, Peer peer, Step step) const {
    bool ok = true;
    for (u32 i = lane_id(); ok && i < count; i += kWarp) {
      if (peer(i) != comm_.rank) {
        Cursor cursor(comm_);
        cursor.open(peer(i));
        if (kMapped) cursor.assume_mapped();
        ok = step(cursor);
      }
      if (kMapped) break;
    }
    return __all_sync(kAllLanes, ok);
  }

  const Comm& comm_;
  Fingerprint sent_;
  const u32 history_;
};

// Compares a call in a block whose groups each either send or receive, so that no sender waits for a peer's
// fingerprint. A group passes the peers that it sends to or receives from. All threads of the block call
// this.
template <class Peer>
__device__ inline bool agree_by_group(const Comm& comm, const Fingerprint& call, Group group, bool receives,
                                      u32 count, Peer peer) {
  const Comparison<> comparison(comm, call);
  __syncthreads();  // All have read the state that begin rewrites.
  if (threadIdx.x < kWarp) comparison.begin();
  return group.all(group.warp() != 0 ||
                   (receives ? comparison.verify(count, peer) : comparison.announce(count, peer)));
}

}  // namespace detail

// What an Agreement is in Go, from Comm.Agree to End.
//
// Numbers the call, swaps fingerprints with other ranks and fails the communicator if any differs. One whole
// warp of a launch calls it, before that warp waits for anything else, and before the launch uses labels.
//
// peers lists the ranks that the call exchanges anything with, each of which must list this one. A job of up
// to 32 ranks needs no list, since all its pairs are compared.
//
// It orders no other memory. If peers are to touch this rank's buffers once they agree, the warp calls
// __threadfence_system() first: its writes before the fingerprint.
__device__ inline bool agree(const Comm& comm, Fingerprint call, const u32* peers = nullptr, u32 count = 0) {
  const bool small = comm.size <= IBCHAN_SMALL_JOB;
  const u32 next = (comm.rank + 1) % comm.size, previous = (comm.rank + comm.size - 1) % comm.size;
  const auto peer = [&](u32 i) {
    if (small) return i;
    if (i < 2) return i == 0 ? next : previous;
    return peers[i - 2] == next || peers[i - 2] == previous ? comm.rank : peers[i - 2];
  };
  return detail::Comparison<>(comm, call).swap(small ? comm.size : 2 + count, peer);
}

// Does what agree does, but with only the listed peers in a job of any size, as Comm.AgreeAmong does in Go.
// With a handle from Comm.PreparedHandle, the kernel then needs no link that its data does not use.
__device__ inline bool agree_among(const Comm& comm, Fingerprint call, const u32* peers, u32 count) {
  return detail::Comparison<>(comm, call).swap(count, [&](u32 i) { return peers[i]; });
}

// Does what agree does in less time and fewer registers, for a job whose Topology is Mapped.
__device__ inline bool agree_mapped(const Comm& comm, const Fingerprint& call) {
  return detail::Comparison<true>(comm, call).swap(comm.size, [](u32 i) { return i; });
}

}  // namespace ibchan
