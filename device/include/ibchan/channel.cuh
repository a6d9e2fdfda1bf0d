// Send, receive, forward, put, get, signal, wait and flush for a thread group.
//
// Every thread of the group has its own Sender or Receiver, makes each call with the same arguments, and gets
// the same result. Constructors and destructors are such calls, so no thread may return ahead of its warp. A
// call is ordered behind what the group's threads did before it, and ahead of what they do after it.
//
// One group at a time may hold a (peer, channel, direction). The Comm must outlive the end. A peer or a
// channel that does not exist fails the communicator.
#pragma once

#include <ibchan/copy.cuh>
#include <ibchan/held.cuh>
#include <ibchan/length.cuh>

namespace ibchan {

// This rank's part of a window, of window.bytes. Any thread may call it.
__device__ inline char* data(const Comm& comm, const Window& window) {
  return detail::at<char>(detail::at<u64>(window.addrs)[comm.rank]);
}

// What a sender says of its next message, so that the receiver can check. It takes a slot. A call of
// agree fails if a label on channel 0 is still unread when it begins.
struct Label {
  u64 count;
  u64 type;  // Up to 8 characters of a name, the first in the lowest byte.
};

// The sending end of a channel, for all threads of one group.
class Sender : detail::Held<detail::LengthSendCursor> {
 public:
  __device__ Sender(const Comm& comm, Group group, int peer, int channel)
      : Held(comm, group, peer, channel) {}

  // Waits for the next slot, which is the group's to fill until release. It holds comm.slot_bytes, and is
  // 16-byte aligned.
  __device__ char* acquire() { return Held::acquire(); }

  // Sends the first bytes of the acquired slot.
  __device__ void release(u32 bytes) {
    send_length(bytes, false);
    Held::release(bytes);
  }

  // Sends a label.
  __device__ bool announce(Label label) {
    return each_slot(sizeof label, [&](char* slot, u64, u32) {
      send_length(sizeof label, false);
      if (group_.leader()) *reinterpret_cast<Label*>(slot) = label;
      if (group_.leader()) cursor_.count_label(detail::kToPeer);
      return true;
    });
  }

  // Sends a message, which the peer receives with the same length. It waits for the peer only when the
  // ring is full. When it returns, src may be reused.
  __device__ bool send(const void* src, u64 bytes) {
    return each_slot(bytes, [&](char* slot, u64 offset, u32 n) {
      send_length(bytes - offset, offset == 0);
      copy(group_, slot, static_cast<const char*>(src) + offset, n);
      return true;
    });
  }

  // Starts to copy from this rank's part of src to the peer's part of dst. The source must stay unchanged
  // until a flush.
  __device__ bool put(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset, u64 bytes) {
    return transfer(dst, dst_offset, src, src_offset, bytes, false);
  }

  // A put and then a signal.
  __device__ bool put_signal(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset,
                             u64 bytes) {
    return transfer(dst, dst_offset, src, src_offset, bytes, true);
  }

  // Starts to copy from the peer's part of src to this rank's part of dst, which holds the bytes after a
  // flush.
  __device__ bool get(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset, u64 bytes) {
    if (!fits(dst, dst_offset, bytes) || !fits(src, src_offset, bytes)) {
      detail::fail(comm_, IBCHAN_FAULT_RANGE, place_);
      return false;
    }
    if (!lead([&] { return cursor_.ok(); })) return false;
    if (bytes != 0 && detail::at<u64>(src.addrs)[place_.peer] == 0) {
      detail::fail(comm_, IBCHAN_FAULT_UNLINKED, place_);
      return false;
    }
    if (bytes != 0 && cursor_.mapped()) {
      const char* mapped = detail::at<char>(detail::at<u64>(src.addrs)[place_.peer]);
      copy(group_, data(comm_, dst) + dst_offset, mapped + src_offset, bytes);
    }
    // The barrier puts the group's loads before the leader's next signal.
    return lead([&] {
      cursor_.count(bytes);
      return cursor_.mapped() || post_gets(dst, dst_offset, src, src_offset, bytes);
    });
  }

  // Signals the peer, behind all earlier puts and gets of this channel.
  __device__ bool signal() { return transfer({}, 0, {}, 0, 0, true); }

  // Waits until all earlier puts and signals of this channel have taken effect at the peer, and its gets have
  // arrived.
  __device__ bool flush() {
    group_.sync();  // The group's stores to a mapped peer before the leader's fence.
    return lead([&] { return cursor_.flush(); });
  }

 private:
  friend class Receiver;

  __device__ void send_length(u64 rest, bool opens) {
    if (group_.leader()) cursor_.send_length(rest, opens);
  }

  // Sends the acquired slot, whose length has been sent.
  __device__ void publish(u32 bytes) { Held::release(bytes); }

  __device__ static bool fits(const Window& w, u64 offset, u64 bytes) {
    return offset <= w.bytes && bytes <= w.bytes - offset;
  }

  // Only the leader calls this.
  __device__ bool post_gets(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset, u64 bytes) {
    for (u64 done = 0, n; done != bytes; done += n) {
      if (!cursor_.await_queue(comm_.queue_depth)) return false;
      n = cursor_.piece(bytes - done);
      cursor_.get(dst, dst_offset + done, src, src_offset + done, n);
    }
    return bytes == 0 || !cursor_.must_await_gets() || (cursor_.flush() && cursor_.expose_gets());
  }

  __device__ bool transfer(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset, u64 bytes,
                           bool signal) {
    if (!fits(dst, dst_offset, bytes) || !fits(src, src_offset, bytes)) {
      detail::fail(comm_, IBCHAN_FAULT_RANGE, place_);
      return false;
    }
    do {
      const u64 n = cursor_.piece(bytes);
      bytes -= n;
      if (!transfer_piece(dst, dst_offset, src, src_offset, n, signal && bytes == 0)) return false;
      dst_offset += n;
      src_offset += n;
    } while (bytes != 0);
    return true;
  }

  __device__ bool transfer_piece(const Window& dst, u64 dst_offset, const Window& src, u64 src_offset,
                                 u64 bytes, bool signal) {
    if (!lead([&] { return cursor_.await_queue(comm_.queue_depth); })) return false;
    if (bytes != 0 && detail::at<u64>(dst.addrs)[place_.peer] == 0) {
      detail::fail(comm_, IBCHAN_FAULT_UNLINKED, place_);
      return false;
    }
    if (bytes != 0 && cursor_.mapped()) {
      char* mapped = detail::at<char>(detail::at<u64>(dst.addrs)[place_.peer]);
      copy(group_, mapped + dst_offset, data(comm_, src) + src_offset, bytes);
      group_.sync();  // The group's stores before the leader's signal or flush.
    }
    if (group_.leader()) cursor_.put(dst, dst_offset, src, src_offset, bytes, signal);
    return true;
  }
};

// The receiving end of a channel, for all threads of one group.
class Receiver : detail::Held<detail::LengthRecvCursor> {
 public:
  __device__ Receiver(const Comm& comm, Group group, int peer, int channel)
      : Held(comm, group, peer, channel) {}

  // Waits for the next slot, which is the group's to read until release. It is 16-byte aligned.
  __device__ const char* acquire() { return Held::acquire(); }

  // Gives the acquired slot back to the peer.
  __device__ void release() { Held::release(0); }

  // Receives a label, and fails the communicator if it differs.
  __device__ bool expect(Label mine) {
    return each_slot(sizeof mine, [&](const char* slot, u64, u32) {
      const Label theirs = {load<u64>(slot, Cache::keep()), load<u64>(slot + sizeof(u64), Cache::keep())};
      if (group_.leader()) cursor_.count_label(detail::kFromPeer);
      if (theirs.count == mine.count && theirs.type == mine.type) return true;
      detail::fail(comm_, IBCHAN_FAULT_MISMATCH, place_, [&](ibchan_status& status) {
        status.mine.count = mine.count;
        status.theirs.count = theirs.count;
        status.mine.type = mine.type;
        status.theirs.type = theirs.type;
      });
      return false;
    });
  }

  // Receives a message. If the peer sent another length, it fails the communicator, and dst may hold
  // anything.
  __device__ bool recv(void* dst, u64 bytes) {
    return each_slot(bytes, [&](char* slot, u64 offset, u32 n) {
      const ibchan_length length = cursor_.load_length();
      copy(group_, static_cast<char*>(dst) + offset, slot, n);
      return cursor_.check_length(length, offset, bytes);
    });
  }

  // Receives a message and sends it on, slot by slot, through transform(out, in, offset, bytes), which all
  // threads call, and which keeps neither pointer. The same group must hold both ends. The length is checked
  // as in recv.
  template <class Transform>
  __device__ bool forward(Sender& to, u64 bytes, Transform transform) {
    return each_slot(bytes, [&](const char* in, u64 offset, u32 n) {
      const ibchan_length length = cursor_.load_length();
      char* out = to.acquire();
      if (out == nullptr || !cursor_.check_length(length, offset, bytes)) return false;
      to.send_length(bytes - offset, offset == 0);
      transform(out, in, offset, n);
      to.publish(n);
      return true;
    });
  }

  __device__ bool forward(Sender& to, u64 bytes) {
    return forward(to, bytes, [&](char* out, const char* in, u64, u32 n) { copy(group_, out, in, n); });
  }

  // Waits for n more signals. All that the peer put on this channel before them is then visible.
  __device__ bool wait(u64 n = 1) {
    return lead([&] { return cursor_.wait_for_signals(n); });
  }
};

}  // namespace ibchan
