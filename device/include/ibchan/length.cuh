// The check of a message's length, as internal/endpoint/length.go makes it for goroutines. Whatever lets a
// user's kernel send a slot does so through LengthSendCursor.
#pragma once

#include <ibchan/call.cuh>
#include <ibchan/cursor.cuh>

namespace ibchan::detail {

// Where the receiver keeps the length that came with a slot: behind the last lane's DATA_READY.
__device__ inline u64 length_inbox(const Comm& comm, const ibchan_endpoint& e, u64 data_ready) {
  return data_ready + (e.lanes - 1) * IBCHAN_LINE + (modulo(e.slot, comm.depth) + 1) * sizeof(ibchan_length);
}

class LengthSendCursor : public SendCursor {
 public:
  using SendCursor::SendCursor;

  // Waits as SendCursor does, and for room in the queue for both the slot and its length. The lengths of the
  // ring's other slots came after this slot's last contents, so they may still be outstanding.
  __device__ bool wait() {
    const u32 later = __popc(posted_lengths_ << (32 - min(comm_.depth - 1, 32u)));
    return wait_for_credit() && await_queue(min(comm_.depth + later, comm_.queue_depth - 1u));
  }

  // Comes before each slot is published, which then announces both. `rest` counts the message's bytes from
  // this slot on. A slot that is filled in place opens no message, since one recv may take several.
  __device__ void send_length(u64 rest, bool opens) {
    if (has_length(rest, opens)) write_length(rest);
    count_length(rest, opens);
  }

  // Keeps in step with another thread's send_length.
  __device__ void count_length(u64 rest, bool opens) {
    const bool posts = !mapped() && has_length(rest, opens);
    e_.posted += posts;
    posted_lengths_ = posted_lengths_ << 1 | posts;
  }

 private:
  // Built-in collectives have rings of their own, and compare their calls' fingerprints instead.
  __device__ bool has_length(u64 rest, bool opens) const {
    return comm_.vc == IBCHAN_VC_USER && (opens || rest < comm_.slot_bytes);
  }

  __device__ void write_length(u64 rest) const {
    const u64 inbox = length_inbox(comm_, e_, e_.peer_counter);
    if (mapped()) return store_relaxed(at<u64>(inbox), e_.slot, rest);
    // The NIC reads it from before this rank's SLOT_FREE.
    const u64 outbox = e_.counter - (modulo(e_.slot, comm_.depth) + 1) * sizeof(ibchan_length);
    store_relaxed(at<u64>(outbox), e_.slot, rest);
    const u32 lane = slot_lane();
    const ibchan_keys k = keys(lane);
    post({outbox, inbox, sizeof(ibchan_length), 0, 0, k.local_control, k.remote_control, 0, lane}, 0);
  }

  u32 posted_lengths_ = 0;  // A bit for each of the latest slots, set if its length took a descriptor.
};

class LengthRecvCursor : public RecvCursor {
 public:
  using RecvCursor::RecvCursor;

  // Starts to load the length of the slot that has been acquired. Other work can hide the wait for it.
  __device__ ibchan_length load_length() const {
    u64 slot, bytes;
    load_relaxed(at<u64>(length_inbox(comm_, e_, e_.counter)), slot, bytes);
    return {slot, bytes};
  }

  // Fails the communicator if the slot, which starts at an offset in a message of `bytes`, came with another
  // length.
  __device__ bool check_length(ibchan_length length, u64 offset, u64 bytes) const {
    if (length.slot != e_.slot || length.bytes == bytes - offset) return true;
    fail_length(comm_.state, comm_.status, place_, bytes, offset + length.bytes);
    return false;
  }

 private:
  __device__ __noinline__ static void fail_length(u64 state, u64 status, Place place, u64 mine, u64 theirs) {
    fail(Comm{0, state, 0, status}, IBCHAN_FAULT_MISMATCH, place, [=](ibchan_status& s) {
      count_bytes(s.mine, mine);
      count_bytes(s.theirs, theirs);
    });
  }
};

}  // namespace ibchan::detail
