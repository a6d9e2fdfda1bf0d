// Short collectives between a few ranks that map each other, by the LL protocol.
//
// A warp takes 512 bytes of each shard at a time, from its loads to its stores, and waits for no other warp.
// The last warp of block 0 compares the call meanwhile.
#include "ll_packet.cuh"
#include "mean.cuh"
#include "unaligned.cuh"

namespace ibchan::kernels {

constexpr int kMaxThreads = (kLLWorkers + 1) * kWarp;

// Returns how much of a shard lies at and after pos, which is at offset in the larger buffer.
__device__ inline int left(const LLCall& call, u32 pos, u32 offset) {
  return min(static_cast<int>(call.shard_bytes - pos), static_cast<int>(call.whole_bytes - offset));
}

// Deals a buffer's shards to a set of ranks, and calls f(wanted, rank, address) for the word at pos of each.
template <class F>
__device__ inline void each_word(const LLCall& call, u32 ranks, const char* buffer, u32 pos, F f) {
  u32 offset = pos, end = pos < call.shard_bytes ? call.whole_bytes : 0;
  each_rank(ranks, [&](int rank, u32 member) {
    asm volatile("" : "+r"(offset));  // Or each rank's addresses would take registers for the whole call.
    f(member && offset < end, rank, const_cast<char*>(buffer) + offset);
    offset += member * call.shard_bytes;
  });
}

// A warp's packets of a ragged call pass through shared memory, which has a stage for each rank.
class RaggedPackets {
 public:
  __device__ RaggedPackets(const Comm& comm, const LLCall& call, u32 pos) : call_(call), pos_(pos) {
    extern __shared__ uint4 shared[];
    stages_ = shared + threadIdx.x / kWarp * comm.size * kStageWords;
  }

  __device__ void load(Word (&words)[kRanks]) const {
    each_stage(call_.loads, [&](uint4* stage, u32 offset, u32 bytes) {
      stage_in(stage, call_.src + offset, Cache::keep().policy, bytes);
    });
    await_stages();
    const uint4* stage = stages_ + lane_id();
    u32 shift = misalignment(call_.src);
    each_rank(call_.loads, [&](int rank, u32 member) {
      if (!member) return;
      const uint4 word = shifted(stage[0], stage[1], shift % sizeof word);
      memcpy(&words[rank], &word, sizeof word);
      stage += kStageWords, shift += call_.shard_bytes;
    });
    __syncwarp();  // These reads before the stages are next written.
  }

  __device__ void store(const Word (&words)[kRanks]) const {
    uint4* stage = stages_ + lane_id();
    each_rank(call_.stores, [&](int rank, u32 member) {
      if (member) *reinterpret_cast<Word*>(stage) = words[rank];
      stage += member * kStageWords;
    });
    __syncwarp();  // Each lane's words before the others' reads.
    each_stage(call_.stores, [&](uint4* stage, u32 offset, u32 bytes) {
      stage_out(call_.dst + offset, Cache::keep(), stage, bytes);
    });
    __syncwarp();  // Those reads before the stages are next written.
  }

 private:
  static constexpr u32 kStageWords = kLLStageBytes / sizeof(uint4);

  // Calls f(stage, offset, bytes) for as many shards as a set has ranks, but for those that end before pos.
  template <class F>
  __device__ void each_stage(u32 ranks, F f) const {
#pragma unroll 1
    for (int shard = 0; shard < __popc(ranks); ++shard) {
      const u32 offset = shard * call_.shard_bytes + pos_;
      const int bytes = min(left(call_, pos_, offset), static_cast<int>(kPacketBytes));
      if (bytes > 0) f(stages_ + shard * kStageWords, offset, bytes);
    }
  }

  const LLCall& call_;
  const u32 pos_;
  uint4* stages_;
};

template <class Element>
__device__ inline Word reduce(Op op, u32 ranks, const Word (&words)[kRanks]) {
  Word result;
  const auto fold_words = [&](auto fold, u32 divisor) {
    using F = decltype(fold);
    typename F::Acc acc[F::kPerWord];
#pragma unroll
    for (auto& a : acc) a = F::identity();
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank == ranks) break;
      F::next(acc, words[rank], 1);
    }
    F::finish(result, acc, divisor, ranks);
  };
  if constexpr (Element::kMayOverflow) {
    if (op == Op::kAvg) {
      fold_words(Mean<Element, false>{}, ranks);
      return result;
    }
  }
  with_fold<Element>(op, [&](auto fold) { fold_words(fold, op == Op::kAvg ? ranks : 1); });
  return result;
}

// Starts the inputs of the packets at pos on their way to L2, a lane to a line.
__device__ inline void prefetch_packets(const LLCall& call, u32 pos) {
  constexpr u32 kLines = kPacketBytes / kCacheLine;
  const u32 shard = lane_id() / kLines, line = pos + lane_id() % kLines * kCacheLine;
  const u32 offset = shard * call.shard_bytes + line;
  if (shard < __popc(call.loads) && left(call, line, offset) > 0) prefetch(call.src + offset);
}

// Takes the packet at packet_pos of each shard through the call's turns.
template <class Element, bool kGeneral>
__device__ inline bool exchange_packet(const Comm& comm, const LLCall& call, const u64* scalar,
                                       Meter::Laps& laps, LLExchange& packets, u32 packet_pos, u32 next_pos,
                                       bool last_call) {
  const u32 pos = packet_pos + lane_id() * sizeof(Word);
  Word words[kRanks] = {};
  const auto offer = [&](Word own) {
#pragma unroll
    for (Word& w : words) w = own;
  };
  if (kGeneral && call.ragged) {
    RaggedPackets(comm, call, packet_pos).load(words);
  } else {
    each_word(call, call.loads, call.src, pos,
              [&](bool wanted, int rank, char* p) { load_if(wanted, p, words[rank]); });
  }
  if (__any_sync(kAllLanes, failed(comm))) return false;
  if constexpr (kGeneral && !is_bytes<Element>) {
    if (call.scalar_kind != ScalarKind::kNoScalar) {
      const Factor<Element> factor({*scalar, call.scalar_kind});
      each_rank(call.loads, [&](int rank, u32) { words[rank] = factor.times(words[rank]); });
    }
  }
  if (call.loads == 1) offer(words[0]);

#pragma unroll 1
  for (bool first = true;; first = false) {
    const LLTurn turn = first ? call.turns[0] : call.turns[1];
    laps.time(Meter::kCopying, [&] { packets.send(words, turn.to); });
    prefetch_packets(call, next_pos);
    if (!packets.receive(words, turn.from)) return false;
    // The peers' blocks have all started, so the next kernel cannot keep them out. A peer may give an earlier
    // call of a batch another launch.
    if (last_call) admit_next();
    if (!first) break;
    if constexpr (!is_bytes<Element>) {
      if (turn.from == packets.peers()) {
        Word result;
        laps.time(Meter::kReducing, [&] { result = reduce<Element>(call.op, comm.size, words); });
        offer(result);
      }
    } else if (call.two_shot) {
      Word received = words[0];  // A rank that is alone keeps its own.
      each_rank(turn.from, [&](int rank, u32 member) { received = member ? words[rank] : received; });
      offer(received);
    }
    if (!call.two_shot) break;
  }
  if (kGeneral && call.ragged) {
    RaggedPackets(comm, call, packet_pos).store(words);
  } else {
    each_word(call, call.stores, call.dst, pos,
              [&](bool wanted, int rank, char* p) { store_if(wanted, p, words[rank]); });
  }
  return true;
}

// A block's share of a call: so many bytes of each shard from first on, and again after every stride. first
// is negative if the call starts at a later warp of the block.
struct BlockShare {
  int first, bytes, stride;
};

// Tallies what a block sends each peer, a lane to a peer, as one post for each turn of a pass.
__device__ inline void count(const Comm& comm, const LLCall& call, BlockShare share) {
  const u32 peer = lane_id();
  if (peer >= comm.size || peer == comm.rank) return;
  const int shards[] = {call.loads == 1 ? 0 : __popc(call.loads & (1u << peer) - 1), call.own_shard};
  u32 bytes = 0, posts = 0;
  for (int start = share.first; start < static_cast<int>(call.shard_bytes); start += share.stride) {
    const int pos = max(start, 0);
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      if (!(call.turns[turn].to >> peer & 1)) continue;
      bytes += min(max(left(call, pos, shards[turn] * call.shard_bytes + pos), 0), start + share.bytes - pos);
      ++posts;
    }
  }
  if (posts != 0) detail::count(comm, {static_cast<int>(peer), static_cast<int>(blockIdx.x)}, bytes, posts);
}

// Runs calls side by side. Unless compares is set, an earlier launch has compared them with the peers'. If
// roomy is set, the next kernel may start before the peers' blocks have.
template <class Element, bool kGeneral>
__device__ inline void ll(const Comm& comm, const Fingerprint& fingerprint, const LLCall* calls,
                          const u64* scalars, u32 call_count, bool compares, bool roomy) {
  __shared__ Meter meter;
  // The shuffle tells the compiler that a warp's lanes stay together.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), workers = blockDim.x / kWarp - 1;
  const auto share_of = [&](const LLCall& call) {
    const int bytes = workers * kPacketBytes, stride = gridDim.x * bytes;
    const int first = blockIdx.x * bytes - (kGeneral ? call.first_worker * kPacketBytes : 0);
    return BlockShare{kGeneral && first <= -bytes ? first + stride : first, bytes, stride};
  };
  meter.reset(comm, blockDim.x - 1);
  enter(comm);
  bool ok = true;
  if (warp < workers) {
    LLExchange packets(comm, blockIdx.x * workers + warp);
    Meter::Laps laps;
#pragma unroll 1
    for (u32 i = 0; i < call_count; ++i) {
      const LLCall& call = calls[i];
      const BlockShare share = share_of(call);
      const int first = share.first + warp * kPacketBytes;
#pragma unroll 1
      for (u32 pos = kGeneral && first < 0 ? first + share.stride : first; ok && pos < call.shard_bytes;
           pos += share.stride) {
        ok = exchange_packet<Element, kGeneral>(comm, call, scalars + i, laps, packets, pos,
                                                pos + share.stride, i + 1 == call_count);
      }
    }
    packets.save();
    laps.add_to(comm, meter);
  } else {
    if (roomy) admit_next();
    meter.start_clock(comm);
    // The meter and the tallies fill the time in which the fingerprints are on their way.
    compares = compares && blockIdx.x == 0;
    const auto rank = [](u32 i) { return i; };
    const detail::Comparison<true> comparison(comm, fingerprint);
    if (compares && (ok = comparison.announce(comm.size, rank))) comparison.begin();
    meter.take_number(comm);
    meter.record_call(comm, fingerprint, gridDim.x);
#pragma unroll 1
    for (u32 i = 0; i < call_count; ++i) count(comm, calls[i], share_of(calls[i]));
    ok = ok && (!compares || comparison.verify(comm.size, rank));
  }
  meter.stop(comm, workers, ok);
}

// The general kernels, which are for batches, also take the calls that are ragged or have scalars,
// since their code would slow the others. Ranks need not agree on which they run.
#define LL_KERNEL(name, Element)                                                                        \
  IBCHAN_KERNEL(ll_##name, kMaxThreads, LLArgs) {                                                       \
    ll<Element, false>(args.comm, args.fingerprint, &args.call, nullptr, 1, true, args.roomy);          \
  }                                                                                                     \
  IBCHAN_KERNEL(ll_batch_##name, kMaxThreads, LLBatchArgs) {                                            \
    ll<Element, true>(args.comm, args.fingerprint, args.calls, args.scalars, args.count, args.compares, \
                      args.roomy);                                                                      \
  }

LL_KERNEL(bytes, Bytes)
IBCHAN_EACH_ELEMENT(LL_KERNEL)

}  // namespace ibchan::kernels
