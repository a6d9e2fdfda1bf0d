// The LL (low latency) protocol: a warp exchanges packets of 16 bytes a lane with every peer. A packet
// announces itself, so it needs no counter and no fence.
//
// Each 64-bit word gives up its lowest bit for a flag, by which the receiver knows that the word has arrived.
// A packet has two copies, used in turn. A rank refills a copy only after the peer's next packet, which the
// peer sends only after reading that copy, so there are no credits either. A peer that gets no words in a turn
// still gets the packet's displaced bits. Every write of a copy's words, or of those bits, is whole and flips
// their flag, so a stale word is always one use old, and no count of turns can wrap into it.
#pragma once

#include <ibchan/await.cuh>

#include "kernel.cuh"

namespace ibchan::kernels {

using Word = ulonglong2;
constexpr int kRanks = IBCHAN_LL_RANKS;
static_assert(kPacketBytes == kWarp * sizeof(Word));
static_assert(4 * kRanks == 8 * sizeof(ibchan_ll_state::flags));

// Calls f(rank) for each of a set of ranks. The loop is unrolled, since registers have no index.
template <class F>
__device__ inline void each_of(u32 ranks, F f) {
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) {
    if (ranks >> rank == 0) break;
    if (ranks >> rank & 1) f(rank);
  }
}

// The packets of one index, to and from all peers. One warp holds them at a time, and all its lanes make each
// call.
class LLExchange {
 public:
  __device__ LLExchange(const Comm& comm, u32 index) : comm_(comm), index_(index) {
    if (is_peer(lane_id())) {
      theirs_ = detail::fingerprint_endpoint(comm, lane_id(), detail::kToPeer)->ring;
      ours_ = detail::fingerprint_endpoint(comm, lane_id(), detail::kFromPeer)->ring;
    }
    // The compiler would move a value that it knows to be uniform to another kind of register at once, and so
    // wait for this load before it starts those of the data.
    state_ = home()[unknown_zero()];
  }

  __device__ bool is_peer(u32 rank) const { return rank < comm_.size && rank != comm_.rank; }

  // Sets of ranks have a bit for each.
  __device__ u32 peers() const { return (1u << comm_.size) - 1 & ~(1u << comm_.rank); }

  // Sends some peers their words, which are then of no more use. Lane r sends all the bits displaced for rank r.
  __device__ void send(Word (&words)[kRanks], u32 to) {
    u64 x = 0, y = 0;
    state_.flags ^= to;
    each_of(to, [&](int rank) {
      Word& w = words[rank];
      const u32 xs = __ballot_sync(kAllLanes, w.x & 1), ys = __ballot_sync(kAllLanes, w.y & 1);
      if (lane_id() == rank) x = xs, y = ys;
      const u32 flag = state_.flags >> rank & 1;
      w = {w.x & ~1ull | flag, w.y & ~1ull | flag};
      detail::store_relaxed(copy(theirs_, rank)->words + 2 * lane_id(), w.x, w.y);
    });
    if (is_peer(lane_id()))
      detail::store_relaxed(own(theirs_)->displaced, x << 32 | turn_flag(), y << 32 | turn_flag());
  }

  // Replaces some peers' words by those that they sent, waits for the other peers too, and ends the turn.
  __device__ bool receive(Word (&words)[kRanks], u32 from) {
    constexpr u32 kPollsTogether = 64;
    state_.flags ^= from << kRanks;
    u32 late = peers();
#pragma unroll 1
    for (u32 polls = 1; late != 0; ++polls) {
      const u32 mine = poll(words, late, late & from);
      late = __reduce_or_sync(kAllLanes, mine);
      if (late != 0 && polls >= kPollsTogether && !await_one(__ffs(late) - 1, mine, from)) return false;
    }
    ++state_.turn;
    state_.flags = __funnelshift_l(state_.flags, state_.flags, 2 * kRanks);
    return true;
  }

  // Makes visible what the peers did ahead of a fence and the words just received.
  __device__ void acquire() const {
    if (is_peer(lane_id()))
      detail::load_acquire(detail::at<ibchan_ll_packet>(ours_ + offset(state_.turn - 1))->displaced);
    __syncwarp();  // Each lane's acquire before the others' later accesses.
  }

  __device__ void save() const {
    if (lane_id() == 0) *home() = state_;
  }

 private:
  struct alignas(8) State : ibchan_ll_state {};

  __device__ static u32 unknown_zero() { return threadIdx.y; }

  __device__ State* home() const { return static_cast<State*>(detail::at<ibchan_state>(comm_.state)->ll + index_); }

  // That of the displaced bits. New memory is all zeros.
  __device__ u32 turn_flag() const { return ~state_.turn >> 1 & 1; }

  __device__ u32 flag_from(u32 rank) const { return state_.flags >> kRanks + rank & 1; }

  __device__ u32 offset(u32 turn) const {
    return IBCHAN_LL_OFFSET + (2 * index_ + turn % 2) * sizeof(ibchan_ll_packet);
  }

  // Lane r knows where rank r's fingerprint buffers are, and the packets lie at a fixed distance from them.
  __device__ ibchan_ll_packet* own(u64 base) const {
    return detail::at<ibchan_ll_packet>(base + offset(state_.turn));
  }

  __device__ ibchan_ll_packet* copy(u64 base, u32 rank) const {
    return detail::at<ibchan_ll_packet>(__shfl_sync(kAllLanes, base + offset(state_.turn), rank));
  }

  __device__ static bool stale(Word word, u32 flag) { return (u32(word.x) ^ flag | u32(word.y) ^ flag) & 1; }

  // Reads from a set of ranks, and returns those of which this lane has missed something.
  __device__ u32 poll(Word (&words)[kRanks], u32 ranks, u32 with_words) const {
    const bool mine = ranks >> lane_id() & 1;
    Word displaced = {};
    if (mine) detail::load_relaxed(own(ours_)->displaced, displaced.x, displaced.y);
    each_of(with_words, [&](int rank) {
      detail::load_relaxed(copy(ours_, rank)->words + 2 * lane_id(), words[rank].x, words[rank].y);
    });
    u32 late = (mine && stale(displaced, turn_flag())) << lane_id();
    each_of(with_words, [&](int rank) {
      const u32 xs = __shfl_sync(kAllLanes, u32(displaced.x >> 32), rank),
                ys = __shfl_sync(kAllLanes, u32(displaced.y >> 32), rank);
      Word& w = words[rank];
      late |= stale(w, flag_from(rank)) << rank;
      w = {w.x & ~1ull | xs >> lane_id() & 1, w.y & ~1ull | ys >> lane_id() & 1};
    });
    return late;
  }

  // In a long wait only one lane polls, and it also watches for errors.
  __device__ bool await_one(int peer, u32 late, u32 with_words) const {
    const ibchan_ll_packet* packet = copy(ours_, peer);
    const int waiter = __ffs(__ballot_sync(kAllLanes, late >> peer & 1)) - 1;
    const auto arrived = [&] {
      Word word, displaced;
      detail::load_relaxed(packet->words + 2 * lane_id(), word.x, word.y);
      detail::load_relaxed(packet->displaced, displaced.x, displaced.y);
      return !(with_words >> peer & 1 && stale(word, flag_from(peer))) && !stale(displaced, turn_flag());
    };
    const detail::Place place = {peer, static_cast<int>(blockIdx.x)};
    return __all_sync(kAllLanes,
                      lane_id() != waiter || detail::await(comm_, place, IBCHAN_AWAITED_DATA, arrived));
  }

  const Comm& comm_;
  const u32 index_;
  u64 ours_ = 0, theirs_ = 0;
  State state_;
};

}  // namespace ibchan::kernels
