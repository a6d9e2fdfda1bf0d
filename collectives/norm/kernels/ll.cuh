// The sum between a few ranks that map each other, by LL packets.
//
// A column is one row of one worker warp, and has rings of its own in each block's part of the window. A
// worker sends the next piece of its input before it waits for the sum of this one, which hides the way there
// and back. The block's last warp compares the call.
#pragma once

#include "normalize.cuh"

namespace ibchan::kernels {

__device__ inline u32 warp_of_block() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// A warp's view of its block's part of the window, on every rank. That begins with each warp's count of the
// pieces of all earlier calls, which numbers its packets. The rings follow.
template <u32 kDepth>
class Rings {
 public:
  using Ring = PacketRing<kDepth>;

  __device__ explicit Rings(const Args& args)
      : own_(data(args.comm, args.window) + blockIdx.x * args.block_window_bytes),
        lanes_(mapped_data(args.comm, args.window, lane_id() % args.comm.size) +
               blockIdx.x * args.block_window_bytes) {}

  __device__ Ring own(u32 index) const { return ring(own_, index); }

  __device__ Ring of(u32 rank, u32 index) const {
    return ring(reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(lanes_), rank)), index);
  }

  __device__ u32 load_count() const { return load<u32>(count(), {}); }

  __device__ void save_count(u32 pieces) const {
    if (lane_id() == 0) store(count(), pieces, {});
  }

 private:
  static_assert(kCountsBytes == kWarp * sizeof(u32));
  static_assert(Ring::kBytes == kDepth * kRowBytes + kDisplacedBytes);

  __device__ static Ring ring(char* part, u32 index) {
    return Ring(part + kCountsBytes + index * Ring::kBytes);
  }
  __device__ char* count() const { return own_ + threadIdx.x / kWarp * sizeof(u32); }

  char* const own_;
  char* const lanes_;  // Lane r has rank r's.
};

// Two ranks send each other their inputs, and both add. Ring c carries column c.
//
// A worker sends piece i + 1 once it has the peer's piece i - 1, which the peer sent after reading i - 3.
template <class Element>
struct OneShot {
  static constexpr u32 kDepth = kOneShotDepth;
  static_assert(kDepth >= 4);

  __device__ static u32 peer(const Args& args, u32) { return 1 - args.comm.rank; }
  __device__ static u32 inbox(const Args&, u32 column) { return column; }
  __device__ static uint4 sum(uint4 own, uint4 received) { return add_words<Element>(own, received); }
  __device__ static void reduce(const Args&, const Rings<kDepth>&, u32) {}
};

// Rank c % size owns column c. A reducer warp of its own adds all ranks' inputs in order, and sends every
// rank the sum. Ring c carries the sums of column c, and the inputs of a rank's reducers follow, by rank.
//
// A worker sends piece i + 1 once it has sum i - 1. A reducer sends sum i once it has every rank's piece i,
// which that sent after reading sum i - 2.
template <class Element>
struct TwoShot {
  static constexpr u32 kDepth = kTwoShotDepth;
  static_assert(kDepth >= 2);

  __device__ static u32 peer(const Args& args, u32 column) { return column % args.comm.size; }

  __device__ static u32 inbox(const Args& args, u32 column) {
    return inboxes(args, column / args.comm.size) + args.comm.rank;
  }

  __device__ static uint4 sum(uint4, uint4 received) { return received; }

  __device__ static void reduce(const Args& args, const Rings<kDepth>& rings, u32 reducer) {
    const Comm& comm = args.comm;
    const u32 column = reducer * comm.size + comm.rank;
    const PacketRing<kDepth> inputs = rings.own(inboxes(args, reducer));
    u32 number = rings.load_count();
    if (column >= args.workers * kRows || __any_sync(kAllLanes, failed(comm))) return;
#pragma unroll 1
    for (const u32 end = number + block_tokens(args) * args.pieces; number != end; ++number) {
      Wide<Element> wide(uint4{});
      const auto add = [&](int rank, uint4 input) {
        if (rank == 0) wide = Wide<Element>(input);
        if (rank != 0) wide.add(input);
      };
      const auto peer = [](int rank) { return rank; };
      if (!inputs.template receive<kLLRanks>(comm, number, comm.size, peer, add)) return;
      const uint4 word = wide.narrow();
#pragma unroll 4
      for (int rank = 0; rank < comm.size; ++rank) rings.of(rank, column).send(number, word);
    }
    rings.save_count(number);
  }

 private:
  __device__ static u32 inboxes(const Args& args, u32 reducer) {
    return args.workers * kRows + reducer * args.comm.size;
  }
};

// A worker's side of either algorithm, as the Sum of normalize.
template <class Algorithm>
class Exchange {
 public:
  using Ring = PacketRing<Algorithm::kDepth>;
  static_assert(kRows == 2);

  // It touches nothing that an earlier kernel may write.
  __device__ Exchange(const Args& args, const Rings<Algorithm::kDepth>& rings, u32 warp)
      : args_(args),
        rings_(rings),
        column_(warp * kRows),
        to_{destination(column_), destination(column_ + 1)},
        from_(rings.own(column_)),
        next_(args) {}

  // Sends the first piece.
  __device__ void begin() {
    number_ = rings_.load_count();
    if (next_.exists()) next_.load(args_.src, loaded_);
    ok_ = !__any_sync(kAllLanes, failed(args_.comm));
    send(number_);
  }

  __device__ bool operator()(const Piece&, Words& words) {
    Words own;
    memcpy(own, sent_, sizeof own);
    send(number_ + 1);
    const auto peer = [&](int row) { return Algorithm::peer(args_, column_ + row); };
    const auto use = [&](int row, uint4 word) { words[row] = Algorithm::sum(own[row], word); };
    if (!ok_ || !from_.template receive<kRows>(args_.comm, number_++, kRows, peer, use)) return false;
    admit_next();  // This block has started on every rank.
    return true;
  }

  __device__ void end() const { rings_.save_count(number_); }

 private:
  __device__ Ring destination(u32 column) const {
    return rings_.of(Algorithm::peer(args_, column), Algorithm::inbox(args_, column));
  }

  __device__ void send(u32 number) {
    if (!ok_ || !next_.exists()) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) to_[row].send(number, sent_[row] = loaded_[row]);
    next_.next();
    if (next_.exists()) next_.load(args_.src, loaded_);
  }

  const Args& args_;
  const Rings<Algorithm::kDepth>& rings_;
  const u32 column_;
  const Ring to_[kRows], from_;
  Piece next_;  // The one in loaded_.
  Words loaded_ = {}, sent_ = {};
  u32 number_;  // Of the next packets to be received.
  bool ok_;
};

template <class Element, class Algorithm>
__device__ inline void by_ll(const Args& args) {
  const u32 warp = warp_of_block();
  if (warp == blockDim.x / kWarp - 1) {
    enter(args.comm);
    if (args.roomy) admit_next();
    if (blockIdx.x == 0) agree_mapped(args.comm, args.call);
    return;
  }
  const Rings<Algorithm::kDepth> rings(args);
  if (warp >= args.workers) {
    enter(args.comm);
    return Algorithm::reduce(args, rings, warp - args.workers);
  }
  Exchange<Algorithm> exchange(args, rings, warp);
  enter(args.comm);
  exchange.begin();
  normalize<Element>(args, exchange);
  exchange.end();
}

}  // namespace ibchan::kernels
