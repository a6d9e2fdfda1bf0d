// How ranks find out whether a call on their own memory can go zero-copy.
//
// A rank whose peers have mapped its buffers launches three kernels. This one compares the call as the staged
// kernel would, and offers each peer the buffers' addresses. If all ranks did so, the zero-copy kernel then
// does the work, and otherwise the staged one. A rank that has nothing to offer needs only that. Before
// a long call it still launches this one, so that it waits for a late peer with one warp and not with all
// blocks.
#pragma once

#include "kernel.cuh"

namespace ibchan::kernels {

// Its offer lies at a fixed distance from a peer's fingerprint buffers, and has the number of the next one.
__device__ inline ibchan_offer* offer_beside(const ibchan_endpoint* fingerprints) {
  return detail::at<ibchan_offer>(fingerprints->ring + IBCHAN_OFFER_OFFSET);
}

// It has one warp, a lane to a rank.
extern "C" __global__ __launch_bounds__(kWarp) void offer(const __grid_constant__ OfferArgs args) {
  const Comm& comm = args.comm;
  const u32 rank = lane_id();
  const bool is_peer = rank < comm.size && rank != comm.rank;
  enter(comm);
  u64 input = 0, output = 0, number = 0;
  const ibchan_offer* theirs = nullptr;
  if (rank < comm.size) input = args.mine.inputs[rank], output = args.mine.outputs[rank];
  const bool offers = (input | output) != 0;
  if (is_peer && offers) {
    const ibchan_endpoint *to = detail::fingerprint_endpoint(comm, rank, detail::kToPeer),
                          *from = detail::fingerprint_endpoint(comm, rank, detail::kFromPeer);
    theirs = offer_beside(from), number = from->slot;
    // A zero-copy call cannot end before the peer has read its offer. After a staged call the peer may still
    // be reading, and it then stages too, whichever offer it sees.
    ibchan_offer* mine = offer_beside(to);
    detail::store_relaxed(&mine->input, input, output);
    detail::store_relaxed(&mine->number, to->slot);
    detail::fence();  // The offer before the fingerprint, whose reader acquires.
  }
  bool offered = agree_mapped(comm, args.call) && (offers || rank >= comm.size);
  admit_next();
  if (offered && is_peer) {
    detail::load_relaxed(&theirs->input, input, output);
    offered = detail::load_relaxed(&theirs->number) == number && (input | output) != 0;
  }
  if (rank < comm.size)
    args.found->addresses.inputs[rank] = input, args.found->addresses.outputs[rank] = output;
  args.found->complete = __all_sync(kAllLanes, offered);
}

}  // namespace ibchan::kernels
