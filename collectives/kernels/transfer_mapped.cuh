// The transfer kernel for the usual call: all peers are mapped, and each group has one transfer. It fills the
// same slots as the general kernel, which a peer may be running.
//
// A short call spends most of its time fetching instructions. So sends, receives and copies within the rank
// all run the same few, and all that needs only the argument is done while the kernel before still runs.
#pragma once

#include "share.cuh"

namespace ibchan::kernels {

// Either end of a channel to a mapped peer. They differ only in how far they may go beyond the peer's
// counter.
class MappedCursor : public detail::Cursor {
 public:
  __device__ MappedCursor(const Comm& comm, bool receives) : Cursor(comm), receives_(receives) {}

  __device__ void open(int peer) {
    open_channel(peer, blockIdx.x, receives_ ? detail::kFromPeer : detail::kToPeer);
    assume_mapped();
  }

  __device__ bool wait() {
    return await_cached(e_.counter, e_.slot + 1 - (receives_ ? 0 : comm_.depth), e_.freed,
                        receives_ ? IBCHAN_AWAITED_DATA : IBCHAN_AWAITED_SLOT);
  }

  __device__ void publish(u32 bytes) const {
    if (!receives_) detail::fence();  // The payload before the counter.
    publish_relaxed();
    if (!receives_) detail::count(comm_, place_, bytes, 1);
  }

 private:
  const bool receives_;
};

// All that a group needs of the argument.
struct SoleTransfer {
  __device__ SoleTransfer(const TransferArgs& args, u32 number) {
    const Flow* flows = reinterpret_cast<const Flow*>(args.words);
    const Transfer* transfers = reinterpret_cast<const Transfer*>(flows + args.flows);
    flow = flows[number];
    ours = transfers[flow.first];
    source = transfers[flow.end - 1].data;
  }

  Flow flow;
  Transfer ours;
  const char* source;  // Only for a copy within the rank.
};

// Carries a block's share of the transfer, from its first piece on. `compared` turns true once this rank's
// call has been compared with its peers'.
__device__ inline bool carry_sole(const Comm& comm, Meter& meter, Group group, const SoleTransfer& t,
                                  const Share& share, Piece piece, const volatile bool& compared) {
  const bool own = t.flow.peer == comm.rank, receives = t.flow.receives;
  MappedCursor cursor(comm, receives);
  if (!own) cursor.open(t.flow.peer);
#pragma unroll 1
  for (u64 slots = 1; piece.exists(); piece = share.piece(slots++)) {
    // The barrier puts what the leader acquired before the group's accesses to the slot.
    if (!group.all(own || !group.leader() || cursor.wait())) return false;
    char *const slot = cursor.slot(), *const ours = t.ours.data + piece.offset;
    if (piece.header != 0 && !receives && group.leader()) store(slot, t.ours.bytes, Cache::keep());
    if (piece.header != 0 && receives && load<u64>(slot, Cache::keep()) != t.ours.bytes) {
      while (!compared) __nanosleep(100);  // A call that differs is named as such, and not by its header.
      return check_header(comm, t.flow.peer, slot, t.ours.bytes);
    }
    const char* from = own ? t.source + piece.offset : receives ? slot + piece.header : ours;
    meter.time(comm, Meter::kCopying, [&] {
      copy_piece(group, receives ? ours : slot + piece.header, from, piece.bytes, !receives);
    });
    // The group must be done with the slot and the endpoint before the leader writes to them.
    group.sync();
    if (group.leader() && !own) cursor.publish(piece.header + piece.bytes);
    cursor.advance();
  }
  if (group.leader()) cursor.save();
  return true;
}

IBCHAN_KERNEL(transfer_mapped, kTransferThreads, TransferArgs) {
  __shared__ Meter meter;
  __shared__ volatile bool compared;
  const Comm& comm = args.comm;
  const u32 warp = threadIdx.x / kWarp, number = args.warp_groups[warp];
  const Group group = group_of(args, number);
  const SoleTransfer t(args, number);
  const Share share(comm, t.ours.bytes, t.flow.peer != comm.rank);
  const Piece first = share.piece(0);
  const bool compares = comm.vc == IBCHAN_VC_COLLECTIVE && blockIdx.x == 0;
  const bool carries = warp < args.first_warp[args.groups];
  if (threadIdx.x == 0) compared = !compares;
  // The store before any thread's load. The vote keeps the compiler from putting off the work above.
  const bool busy = __syncthreads_or(first.exists());
  enter(comm);
  if (args.roomy) admit_next();
  meter.start(comm);
  bool ok = true;
  // The last warp is in no group or else receives, so it holds up no peer.
  if (compares && warp + 1 == kTransferWarps) {
    ok = agree_mapped(comm, args.call);
    compared = true;
  }
  if (busy && carries) ok &= carry_sole(comm, meter, group, t, share, first, compared);
  meter.end(comm, args.call, gridDim.x, kTransferWarps, ok);
}

}  // namespace ibchan::kernels
