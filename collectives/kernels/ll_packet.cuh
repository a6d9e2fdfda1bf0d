// The LL (low latency) protocol: a warp exchanges packets of 16 bytes a lane with every peer. A packet
// announces itself, so it needs no counter and no fence.
//
// Each 64-bit word gives up its lowest bit for a flag, by which the receiver knows that the word has arrived.
// A packet has two copies, used in turn. A rank refills a copy only after the peer's next packet, which the
// peer sends only after reading that copy, so there are no credits either. A peer that gets no words in a
// turn still gets the packet's displaced bits. Every write of a copy's words, or of those bits, is whole and
// flips their flag, so a stale word is always one use old, and no count of turns can wrap into it.
#pragma once

#include <ibchan/await.cuh>

#include "kernel.cuh"

namespace ibchan::kernels {

using Word = ulonglong2;
constexpr int kRanks = IBCHAN_LL_RANKS;
static_assert(kPacketBytes == kWarp * sizeof(Word));
static_assert(4 * kRanks == 8 * sizeof(ibchan_ll_state::flags));

// Calls f(rank, member) for ranks that include a set's, where member is 1 for those and otherwise 0. The loop
// is unrolled, since registers have no index. It has few branches, so that the ranks' latencies overlap.
template <class F>
__device__ inline void each_rank(u32 ranks, F f) {
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) {
    if ((rank == 2 || rank == 4) && ranks >> rank == 0) break;
    f(rank, ranks >> rank & 1);
  }
}

// These are relaxed accesses with a predicate, where the compiler would branch.

__device__ inline void load_if(u32 wanted, const void* p, Word& w) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
               : "+l"(w.x), "+l"(w.y)
               : "l"(p), "r"(wanted)
               : "memory");
}

__device__ inline void store_if(u32 wanted, void* p, Word w) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%2], {%0, %1}; }"
               :
               : "l"(w.x), "l"(w.y), "l"(p), "r"(wanted)
               : "memory");
}

// Gives the halves of w the lowest bits of x and y, if wanted is 1.
__device__ inline void set_lowest_if(u32 wanted, Word& w, u32 x, u32 y) {
  w = {w.x & ~u64{wanted} | x & wanted, w.y & ~u64{wanted} | y & wanted};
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

  // Sends some peers their words, which are then of no more use. Lane r sends all the bits displaced for rank
  // r.
  __device__ void send(Word (&words)[kRanks], u32 to) {
    u64 x = 0, y = 0;
    state_.flags ^= to;
    each_rank(to, [&](int rank, u32 member) {
      Word& w = words[rank];
      const u32 xs = __ballot_sync(kAllLanes, w.x & 1), ys = __ballot_sync(kAllLanes, w.y & 1);
      if (lane_id() == rank) x = xs, y = ys;
      set_lowest_if(member, w, state_.flags >> rank, state_.flags >> rank);
      store_if(member, copy(theirs_, rank)->words + 2 * lane_id(), w);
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

  __device__ State* home() const {
    return static_cast<State*>(detail::at<ibchan_state>(comm_.state)->ll + index_);
  }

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
    each_rank(with_words, [&](int rank, u32 member) {
      load_if(member, copy(ours_, rank)->words + 2 * lane_id(), words[rank]);
    });
    u32 late = (mine && stale(displaced, turn_flag())) << lane_id();
    each_rank(with_words, [&](int rank, u32 member) {
      const u32 xs = __shfl_sync(kAllLanes, u32(displaced.x >> 32), rank),
                ys = __shfl_sync(kAllLanes, u32(displaced.y >> 32), rank);
      late |= (stale(words[rank], flag_from(rank)) & member) << rank;
      set_lowest_if(member, words[rank], xs >> lane_id(), ys >> lane_id());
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
