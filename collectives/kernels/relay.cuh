// The two-level AllToAllV, whose schedule transfer_relay.go explains. A block drives one channel, and carries
// its share of every message. Each of its groups serves one flow.
//
// Blocks do not talk to each other. So a relay gets a message's header on every channel. The target knows
// its own count, and gets the header only on channel 0, to check.
#pragma once

#include "header.cuh"

namespace ibchan::kernels {

// One direction of a flow: the bytes to or from one peer at a time, packed into slots. Every thread of the
// group makes each call.
template <class Cursor>
class SlotStream {
 public:
  __device__ SlotStream(const Comm& comm, Group group) : comm_(comm), group_(group), cursor_(comm) {}
  SlotStream(const SlotStream&) = delete;

  // Only a failure leaves a stream open, and its slot is then not passed on.
  __device__ ~SlotStream() { close(); }

  // Returns the place of the next bytes, or null after a failure. The peer stays the same until end.
  __device__ char* next(u32 peer) {
    if (!open_) cursor_.open(peer, blockIdx.x);
    open_ = true;
    // The barrier puts what the leader acquired before the group's accesses to the slot.
    if (used_ == 0 && !group_.all(!group_.leader() || cursor_.wait())) return nullptr;
    return cursor_.slot() + used_;
  }

  __device__ u32 room() const { return comm_.slot_bytes - used_; }

  // Goes past bytes that the group has written or read.
  __device__ void pass(u32 bytes) {
    used_ += (bytes + kHeaderBytes - 1) / kHeaderBytes * kHeaderBytes;
    if (room() == 0) release();
  }

  __device__ void end() {
    if (used_ != 0) release();
    close();
  }

 private:
  __device__ void release() {
    group_.sync();  // The group's accesses to the slot before the leader's release.
    if (group_.leader()) cursor_.publish(used_);
    cursor_.advance();
    used_ = 0;
  }

  // Every thread has read the endpoint's state by the first barrier of next, so the leader may rewrite it.
  __device__ void close() {
    if (!open_) return;
    if (group_.leader()) cursor_.save();
    group_.sync();  // The leader's stores before any thread opens the endpoint again.
    open_ = false;
  }

  const Comm& comm_;
  const Group group_;
  Cursor cursor_;
  u32 used_ = 0;
  bool open_ = false;
};

using InStream = SlotStream<detail::RecvCursor>;
using OutStream = SlotStream<detail::SendCursor>;

// Sends, forwards or receives this block's share of a message. It returns false after a failure.
__device__ inline bool carry_message(const RelayArgs& args, Meter& meter, Group group,
                                     const RelayedMessage& m, InStream& in, OutStream& out) {
  const Comm& comm = args.comm;
  const bool reads = m.source != comm.rank, writes = m.target != comm.rank;
  const u64* offsets = args.table ? args.table : args.words;
  const u64 *sent = offsets + m.target, *received = offsets + comm.size + 1 + m.source;
  u64 total = reads ? received[1] - received[0] : sent[1] - sent[0];

  if (reads && (writes || blockIdx.x == 0)) {
    const char* header = in.next(m.from);
    if (header == nullptr) return false;
    if (writes) {
      total = detail::load_relaxed(reinterpret_cast<const u64*>(header));
    } else if (!check_header(comm, m.source, header, total)) {
      return false;
    }
    in.pass(kHeaderBytes);
  }
  if (writes && (m.to != m.target || blockIdx.x == 0)) {
    char* header = out.next(m.to);
    if (header == nullptr) return false;
    if (group.leader()) store(header, total, Cache::keep());
    out.pass(kHeaderBytes);
  }

  // Shares are whole pieces, so a short message takes only the first channels.
  const u64 unit = u64{gridDim.x} * kCopyBytes, share = (total + unit - 1) / unit * kCopyBytes;
  const u64 end = min(share * (blockIdx.x + 1), total);
#pragma unroll 1
  for (u64 at = share * blockIdx.x; at < end;) {
    const char* from = reads ? in.next(m.from) : args.src + sent[0] + at;
    if (from == nullptr) return false;
    char* to = writes ? out.next(m.to) : args.dst + received[0] + at;
    if (to == nullptr) return false;
    // A stream that this message does not use has a whole slot's room.
    const u32 bytes = min(end - at, u64{min(in.room(), out.room())});
    meter.time(comm, Meter::kCopying, [&] { copy(group, to, from, bytes); });
    if (writes) out.pass(bytes);
    if (reads) in.pass(bytes);
    at += bytes;
  }
  if (!m.out_shared) out.end();
  if (!m.in_shared) in.end();
  return true;
}

__device__ inline bool carry_flow(const RelayArgs& args, Meter& meter, Group group, u32 flow) {
  InStream in(args.comm, group);
  OutStream out(args.comm, group);
  bool ok = true;
#pragma unroll 1
  for (u32 i = args.first_message[flow]; ok && i < args.first_message[flow + 1]; ++i) {
    const RelayedMessage m = args.messages[i];
    ok = carry_message(args, meter, group, m, in, out);
  }
  return ok;
}

IBCHAN_KERNEL(relay, (kRelayFlows * kFlowThreads), RelayArgs) {
  __shared__ Meter meter;
  enter(args.comm);
  meter.start(args.comm);
  const u32 flow = threadIdx.x / kFlowThreads;
  const Group group(flow * kFlowThreads, kFlowThreads, 1 + flow);
  // Every message has a header on channel 0, so no target ends its call with the bytes of a rank that
  // differs. The flow that reads from nobody announces the call.
  const u32 first = flow == kFlowDown ? args.near_peers : 0,
            end = flow == kFlowAcross ? args.near_peers : args.peer_count;
  bool ok =
      blockIdx.x != 0 || detail::agree_by_group(args.comm, args.call, group, flow != kFlowUp, end - first,
                                                [&](u32 i) { return args.peers[first + i]; });
  ok = ok && carry_flow(args, meter, group, flow);
  meter.end(args.comm, args.call, gridDim.x, blockDim.x / kWarp, ok);
}

}  // namespace ibchan::kernels
