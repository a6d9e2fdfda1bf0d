// The check that ranks are making the same collective call.
#pragma once

#include <ibchan/cursor.cuh>

namespace ibchan {
namespace detail {

// Two boxes need no credits: a rank refills one only after the peer's next fingerprint, which the peer
// sends only after reading that box.
class MailCursor : public Cursor {
 public:
  __device__ MailCursor(const Comm& comm, int peer) : Cursor(comm) { open({peer, -1}, 2 * comm.channels); }

  __device__ bool announce(Fingerprint mine) {
    mine.count |= e_.signals << IBCHAN_COUNT_BITS;
    if (!await_queue(kBoxes)) return false;
    ibchan_mailbox* box = at<ibchan_mailbox>(e_.ring + box_offset());
    box->fingerprint = mine;
    if (!mapped()) {
      const u64 remote = e_.peer_ring + box_offset();
      const ibchan_keys k = keys(0);
      post({e_.ring + box_offset(), remote, sizeof mine, remote + sizeof mine, kBoxes, k.local_control,
            k.remote_control, k.remote_control, 0});
    } else {
      store_release(&box->stamp, e_.slot + kBoxes);  // The fingerprint before its stamp.
    }
    home_->completed = e_.completed;
    return true;
  }

  __device__ bool verify(Fingerprint mine) {
    mine.count |= e_.freed << IBCHAN_COUNT_BITS;
    const u64 box = e_.counter + box_offset();
    if (!await_data(box + sizeof mine, e_.slot + 1, IBCHAN_AWAITED_CALL)) return false;
    const Fingerprint theirs = at<ibchan_mailbox>(box)->fingerprint;
    advance();
    home_->slot = e_.slot;
    home_->posted = e_.posted;
    home_->flushes = e_.flushes;
    if (same(mine, theirs)) return true;
    fail(comm_, IBCHAN_FAULT_MISMATCH, place_, [&](ibchan_status& status) {
      status.mine = mine;
      status.theirs = theirs;
    });
    return false;
  }

 private:
  static constexpr u32 kBoxes = 2;

  __device__ u64 box_offset() const { return e_.slot % kBoxes * sizeof(ibchan_mailbox); }

  __device__ static bool same(const Fingerprint& a, const Fingerprint& b) {
    constexpr int kWords = sizeof(Fingerprint) / sizeof(u64);
    u64 x[kWords], y[kWords], difference = 0;
    memcpy(x, &a, sizeof a);
    memcpy(y, &b, sizeof b);
#pragma unroll
    for (int i = 0; i < kWords; ++i) difference |= x[i] ^ y[i];
    return difference == 0;
  }
};

}  // namespace detail

// Numbers the call, swaps fingerprints with other ranks and fails the communicator if any differs. One whole
// warp of a launch calls it, before that warp waits for anything else, and before the launch uses labels.
//
// peers lists the ranks that the call exchanges anything with, each of which must list this one. A job of up
// to 32 ranks needs no list.
__device__ inline bool agree(const Comm& comm, Fingerprint call, const u32* peers = nullptr, u32 count = 0) {
  if (lane_id() == 0) call.sequence = ++detail::at<ibchan_state>(comm.state)->calls;
  call.sequence = __shfl_sync(kAllLanes, call.sequence, 0);
  const bool small = comm.size <= IBCHAN_SMALL_JOB;
  const u32 next = (comm.rank + 1) % comm.size, previous = (comm.rank + comm.size - 1) % comm.size;
  const u32 total = small ? comm.size : 2 + count;
  // This rank stands for none.
  const auto peer = [&](u32 i) {
    if (small) return i;
    if (i < 2) return i == 0 ? next : previous;
    return peers[i - 2] == next || peers[i - 2] == previous ? comm.rank : peers[i - 2];
  };

  bool ok = true;
  for (u32 i = lane_id(); ok && i < total; i += kWarp) {
    ok = peer(i) == comm.rank || detail::MailCursor(comm, peer(i)).announce(call);
  }
  __syncwarp();  // No lane waits before all have announced.
  for (u32 i = lane_id(); ok && i < total; i += kWarp) {
    ok = peer(i) == comm.rank || detail::MailCursor(comm, peer(i)).verify(call);
  }
  return __all_sync(kAllLanes, ok);
}

}  // namespace ibchan
