// Direct reduce-scatter and allgather: every rank exchanges its shards with every other.
//
// A block drives one channel. Its first warps send and the rest receive, so neither direction ever holds up
// the other, and a message of any size gets through.
//
// This file and those that it includes use only the promised device API.
#include "scale.cuh"

namespace ibchan::kernels {

// No other split of the warps was faster for every number of ranks on an H100.
constexpr u32 kGroupThreads = kDirectThreads / 2;

// Starts the first bytes of each input chunk on their way to L2, while the channels' state is being read.
__device__ inline void prefetch_inputs(const DirectArgs& args, Tiles tiles, u32 chunks) {
  const u64 offset = tiles.first + lane_id() * kCacheLine;
  if (offset >= tiles.total) return;
  for (u32 chunk = threadIdx.x / kWarp; chunk < chunks; chunk += kDirectThreads / kWarp) {
    prefetch(args.src + chunk * args.shard_bytes + offset);
  }
}

template <class Send, class Recv>
__device__ inline void exchange(const DirectArgs& args, u32 input_chunks, Meter::Phase receiving, Send send,
                                Recv recv) {
  __shared__ Pipeline outbound, inbound;
  __shared__ Meter meter;
  const Comm& comm = args.comm;
  const int channel = blockIdx.x;
  const Tiles tiles = {u64{args.tile_bytes} * channel, u64{args.tile_bytes} * gridDim.x, args.shard_bytes,
                       args.tile_bytes};
  enter(comm);
  if (all_offered(args.offers)) return;
  prefetch_inputs(args, tiles, input_chunks);
  meter.start(comm);
  bool ok;
  if (threadIdx.x < kGroupThreads) {
    ok = outbound.send(comm, Group(0, kGroupThreads, 1), channel, tiles, [&](Worker& worker, Step step) {
      meter.time(comm, Meter::kCopying, [&] { send(worker, step); });
    });
  } else {
    ok = inbound.recv(
        comm, Group(kGroupThreads, kGroupThreads, 2), channel, tiles,
        [&](Worker& worker, Step step) {
          // The peers' blocks have all sent, so the next kernel cannot keep them out.
          if (step.offset + tiles.stride >= tiles.total) admit_next();
          meter.time(comm, receiving, [&] { recv(worker, step); });
        },
        [&] { return channel != 0 || args.offers != nullptr || agree(comm, args.call); });
  }
  meter.end(comm, args.call, gridDim.x, 2 * kDirectWorkers, ok);
}

// Calls f(peer) for each peer. Each channel starts at another, so that the links are evenly loaded.
template <class F>
__device__ inline void each_peer(const Comm& comm, F f) {
  u32 distance = 1 + blockIdx.x % max(comm.size - 1, 1u);
#pragma unroll 1
  for (u32 turn = 1; turn < comm.size; ++turn) {
    const u32 peer = comm.rank + distance;
    f(peer < comm.size ? peer : peer - comm.size);
    if (++distance == comm.size) distance = 1;
  }
}

// One tile from all ranks, as reduce_tile takes it.
struct RankReduction {
  char* const* slots;
  const char* own;
  char* out;
  uint4* staging;
  u32 rank, count, bytes, divisor;
  bool aligned;

  __device__ Address source(u32 r) const {
    // Streaming the slots took a third longer for 8 ranks of unaligned int8.
    return r == rank ? Address{const_cast<char*>(own), Cache::stream()}
                     : Address{slots[r], aligned ? Cache::stream() : Cache::keep()};
  }

  template <class Write>
  __device__ void each_target(Write write) const {
    write(out, Cache::stream());
  }
};

template <class Element, bool kScaled>
__device__ inline void reduce_scatter(const DirectArgs& args) {
  const Comm& comm = args.comm;
  exchange(
      args, comm.size, Meter::kReducing,
      [&](Worker& worker, Step step) {
        each_peer(comm, [&](u32 peer) {
          each_piece(worker, step.bytes, [&](u32 pos, u32 bytes) {
            const char* src = args.src + peer * args.shard_bytes + step.offset + pos;
            char* dst = step.slots[peer] + pos;
            if constexpr (kScaled) {
              warp_scale(src, Cache::stream(), bytes, Factor<Element>(args.scalar),
                         [&](auto write) { write(dst, Cache::keep()); });
            } else {
              warp_copy(dst, Cache::keep(), src, Cache::stream(), bytes);
            }
          });
        });
      },
      [&](Worker& worker, Step step) {
        const char* own = args.src + comm.rank * args.shard_bytes + step.offset;
        // Unaligned, it would start wherever the static variables end, and rows would straddle lines.
        extern __shared__ __align__(kCacheLine) uint4 staging[];
        char* out = args.dst + step.offset;
        const u32 divisor = !kScaled && args.op == Op::kAvg ? comm.size : 1;
        const bool aligned = (reinterpret_cast<u64>(own) | reinterpret_cast<u64>(out)) % sizeof(uint4) == 0;
        const RankReduction r = {step.slots, own,        out,     staging, comm.rank,
                                 comm.size,  step.bytes, divisor, aligned};
        if constexpr (kScaled) {
          const Scaled<RankReduction, Element> scaled = {r, comm.rank, Factor<Element>(args.scalar)};
          reduce_tile<Fold<Element, Op::kSum>>(worker, scaled);
        } else {
          reduce_tile<Element>(args.op, worker, r);
        }
      });
}

__device__ inline void all_gather(const DirectArgs& args) {
  const Comm& comm = args.comm;
  exchange(
      args, 1, Meter::kCopying,
      [&](Worker& worker, Step step) {
        each_piece(worker, step.bytes, [&](u32 pos, u32 bytes) {
          const char* src = args.src + step.offset + pos;
          char* own = args.dst + comm.rank * args.shard_bytes + step.offset + pos;
          warp_broadcast(src, Cache::stream(), bytes, own, [&](auto write) {
            each_peer(comm, [&](u32 peer) { write(step.slots[peer] + pos, Cache::keep()); });
            if (own != src) write(own, Cache::stream());
          });
        });
      },
      [&](Worker& worker, Step step) {
        each_peer(comm, [&](u32 peer) {
          each_piece(worker, step.bytes, [&](u32 pos, u32 bytes) {
            char* dst = args.dst + peer * args.shard_bytes + step.offset + pos;
            warp_copy(dst, Cache::stream(), step.slots[peer] + pos, Cache::stream(), bytes);
          });
        });
      });
}

// A call with a scalar has a kernel of its own, since its code would make the other spill.
#define REDUCE_SCATTER(name, Element)                                                                        \
  IBCHAN_KERNEL(reduce_scatter_##name, kDirectThreads, DirectArgs) { reduce_scatter<Element, false>(args); } \
  IBCHAN_KERNEL(reduce_scatter_scaled_##name, kDirectThreads, DirectArgs) {                                  \
    reduce_scatter<Element, true>(args);                                                                     \
  }

IBCHAN_EACH_ELEMENT(REDUCE_SCATTER)

IBCHAN_KERNEL(all_gather_direct, kDirectThreads, DirectArgs) { all_gather(args); }

}  // namespace ibchan::kernels
