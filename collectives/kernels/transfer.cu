// Grouped sends and receives. A block drives one channel, and each of its groups serves some of the flows.
//
// A flow is all transfers with one peer in one direction, in order. A group that has several takes whichever
// can go on, so no transfer waits for another peer's.
#include "relay.cuh"
#include "transfer_mapped.cuh"

namespace ibchan::kernels {

__device__ inline const Flow* flows(const TransferArgs& args) {
  return reinterpret_cast<const Flow*>(args.table ? args.table : args.words);
}

__device__ inline Transfer transfer_at(const TransferArgs& args, u32 i) {
  return reinterpret_cast<const Transfer*>(flows(args) + args.flows)[i];
}

// How far this block has got with a flow: the transfer, and how many of its slots are done.
struct Position {
  u64 slots;
  u32 transfer;
};
static_assert(sizeof(Position) == kPositionBytes);

template <class Cursor>
class HeldEnd : detail::Held<Cursor> {
 public:
  __device__ HeldEnd(const Comm& comm, Group group, int peer)
      : detail::Held<Cursor>(comm, group, peer, blockIdx.x) {}

  // Hands the slot to the peer. A receiver must have copied it out, so that its credit needs no fence.
  __device__ void release(u32 bytes, bool receives) {
    Cursor& cursor = this->cursor_;
    this->group_.sync();  // The group's accesses to the slot before the leader's release.
    if (this->group_.leader() && receives && cursor.mapped()) {
      cursor.publish_relaxed();
    } else if (this->group_.leader()) {
      cursor.publish(bytes);
    }
    cursor.advance();
  }

  // Returns the next slot. It returns null after a failure or, unless it may wait, if the peer is behind.
  __device__ char* acquire(bool may_wait) {
    // A peer that is keeping up takes less time than it does to turn to another.
    constexpr u32 kPolls = 8;
    Cursor& cursor = this->cursor_;
    const auto wait = [&] {
#pragma unroll 1
      for (u32 polls = 1; !may_wait && !cursor.ready(); ++polls) {
        if (polls == kPolls) return false;
      }
      return cursor.wait();
    };
    return this->lead(wait) ? cursor.slot() : nullptr;
  }
};

// Carries a flow on from a position, as far as it can.
template <class Cursor, bool kReceives>
__device__ inline void carry(const TransferArgs& args, Meter& meter, Group group, const Flow& flow,
                             Position& at, bool may_wait) {
  HeldEnd<Cursor> end(args.comm, group, flow.peer);
#pragma unroll 1
  for (; at.transfer < flow.end; at = {0, at.transfer + 1}) {
    const Transfer t = transfer_at(args, at.transfer);
    const Share share(args.comm, t.bytes, true);
#pragma unroll 1
    for (Piece piece; (piece = share.piece(at.slots)).exists(); ++at.slots) {
      char* slot = end.acquire(may_wait);
      if (slot == nullptr) return;
      if (kReceives && piece.header != 0 && !check_header(args.comm, flow.peer, slot, t.bytes)) return;
      if (!kReceives && piece.header != 0 && group.leader()) store(slot, t.bytes, Cache::keep());
      char *ours = t.data + piece.offset, *ring = slot + piece.header;
      meter.time(args.comm, Meter::kCopying, [&] {
        copy_piece(group, kReceives ? ours : ring, kReceives ? ring : ours, piece.bytes, !kReceives);
      });
      end.release(piece.header + piece.bytes, kReceives);
    }
  }
}

__device__ inline void copy_within(const TransferArgs& args, Meter& meter, Group group, const Flow& flow,
                                   Position& at) {
#pragma unroll 1
  for (; at.transfer < flow.end; at.transfer += 2) {
    const Transfer to = transfer_at(args, at.transfer), from = transfer_at(args, at.transfer + 1);
    const Share share(args.comm, to.bytes, false);
    Piece piece;
#pragma unroll 1
    for (u64 tile = 0; (piece = share.piece(tile)).exists(); ++tile) {
      meter.time(args.comm, Meter::kCopying, [&] {
        copy_piece(group, to.data + piece.offset, from.data + piece.offset, piece.bytes, false);
      });
    }
  }
  group.sync();  // Every thread has read the choice before the leader makes the next.
}

template <class Cursor>
__device__ inline bool is_ready(const Comm& comm, int peer) {
  Cursor cursor(comm);
  cursor.open(peer, blockIdx.x);
  return cursor.ready();
}

// The flows of one group. Its leader alone uses this.
struct Schedule {
  static constexpr u32 kNone = ~0u;

  const TransferArgs& args;
  Position* positions;  // By flow.
  u32 first, count;
  u32 left = 0, turn = 0;

  __device__ void start() {
#pragma unroll 1
    for (u32 i = first; i < first + count; ++i) {
      const Flow flow = flows(args)[i];
      Position at = {0, flow.first};
      // A flow is ready only if its peer is, so this block must not wait for one that has nothing for it.
      while (flow.peer != args.comm.rank && at.transfer < flow.end &&
             !Share(args.comm, transfer_at(args, at.transfer).bytes, true).piece(0).exists()) {
        ++at.transfer;
      }
      left += at.transfer < flow.end;
      positions[i] = at;
    }
  }

  // Waits until a flow can go on, and returns it. The last flow is returned at once, and waits in carry.
  __device__ u32 next() {
    constexpr u32 kPassesPerCheck = 32;
    const Comm& comm = args.comm;
    detail::Patience patience = {};
#pragma unroll 1
    for (u32 pass = 1; left != 0; ++pass) {
#pragma unroll 1
      for (u32 n = 0; n < count; ++n) {
        const u32 i = first + turn;
        if (++turn == count) turn = 0;
        const Flow flow = flows(args)[i];
        if (positions[i].transfer == flow.end) continue;
        if (left == 1 || flow.peer == comm.rank) return i;
        const detail::Place place = {static_cast<int>(flow.peer), static_cast<int>(blockIdx.x)};
        const u32 awaited = flow.receives ? IBCHAN_AWAITED_DATA : IBCHAN_AWAITED_SLOT;
        if (pass == kPassesPerCheck) detail::add(&detail::tally(comm, place)->stalls, 1);
        if (pass % kPassesPerCheck == 0) {
          patience = detail::review(comm.state, comm.status, comm.timeout_nanos,
                                    detail::stall_of(comm, place.peer, awaited), patience.start);
        }
        // The poll follows the review, since a peer may deliver and then leave.
        if (flow.receives ? is_ready<detail::RecvCursor>(comm, place.peer)
                          : is_ready<detail::SendCursor>(comm, place.peer)) {
          return i;
        }
        if (patience.fault == 0) continue;
        detail::fail(comm.state, comm.status, patience.fault, place, awaited);
        return kNone;
      }
    }
    return kNone;
  }
};

// What a leader tells its group.
struct Choice {
  u32 flow;
  bool last;  // No other flow is left.
};

// Returns false if a flow has not ended. Only the leader's answer counts.
__device__ inline bool serve(const TransferArgs& args, Meter& meter, Group group, u32 number) {
  extern __shared__ Position positions[];
  __shared__ Choice choices[kTransferGroups];
  const u32 first = args.first_flow[number], count = args.first_flow[number + 1] - first;
  Schedule schedule = {args, positions, first, count};
  // Most groups have one flow, and so nothing to choose.
  const bool chooses = count != 1;
  if (chooses && group.leader()) schedule.start();
#pragma unroll 1
  for (bool ok = true;;) {
    Choice choice = {first, true};
    if (chooses) {
      if (group.leader()) choices[number] = {ok ? schedule.next() : Schedule::kNone, schedule.left == 1};
      group.sync();  // The choice and its position before the group reads them.
      choice = choices[number];
      if (choice.flow == Schedule::kNone) return schedule.left == 0;
    }
    const Flow flow = flows(args)[choice.flow];
    Position at = chooses ? positions[choice.flow] : Position{0, flow.first};
    // Each of these ends with a barrier.
    if (flow.peer == args.comm.rank) {
      copy_within(args, meter, group, flow, at);
    } else if (flow.receives) {
      carry<detail::RecvCursor, true>(args, meter, group, flow, at, choice.last);
    } else {
      carry<detail::SendCursor, false>(args, meter, group, flow, at, choice.last);
    }
    if (!chooses) return at.transfer == flow.end;
    if (group.leader()) {
      positions[choice.flow] = at;
      schedule.left -= at.transfer == flow.end;
      ok = at.transfer == flow.end || !failed(args.comm);
    }
  }
}

IBCHAN_KERNEL(transfer, kTransferThreads, TransferArgs) {
  __shared__ Meter meter;
  enter(args.comm);
  if (args.roomy) admit_next();
  meter.start(args.comm);
  const u32 mine = args.warp_groups[threadIdx.x / kWarp];
  const Group group = group_of(args, mine);
  bool ok = true;
  // A call that differs is named as such, before a header is taken for the difference.
  if (args.comm.vc == IBCHAN_VC_COLLECTIVE && blockIdx.x == 0) {
    const Flow* own = flows(args) + args.first_flow[mine];
    const u32 count = args.first_flow[mine + 1] - args.first_flow[mine];
    ok = detail::agree_by_group(args.comm, args.call, group, count != 0 && own->receives, count,
                                [&](u32 i) { return own[i].peer; });
  }
  ok = ok && serve(args, meter, group, mine);
  meter.end(args.comm, args.call, gridDim.x, blockDim.x / kWarp, ok);
}

}  // namespace ibchan::kernels
