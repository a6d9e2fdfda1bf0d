// Collectives on registered buffers, between a few ranks that map each other. A rank takes its own part
// from one input or reduces it from all, and writes it to one output or to all.
//
// Each block passes a barrier with the same block of every peer before it touches their buffers, and again
// when it is done. If the ranks have offered their buffers, that was the first barrier.
#include "ll_packet.cuh"
#include "offer.cuh"
#include "reduce.cuh"

namespace ibchan::kernels {

// Two more warps follow the workers: one runs the peer barriers, and one of block 0 compares the call.
constexpr u32 kWorkers = kZeroCopyWorkers;
constexpr int kThreads = (kWorkers + 2) * kWarp;

// Where this rank's part lies, in each buffer that it reads or writes.
struct Parts {
  char* sources[kRanks];
  char* targets[kRanks];
  bool aligned;  // Whether all of them are multiples of 16.
};

// Lanes beyond a side's ranks repeat its last.
__device__ inline char* part_of(const ZeroCopyArgs& args, bool is_input) {
  const Buffer& b = is_input ? args.input : args.output;
  const ZeroCopySide side = is_input ? args.sources : args.targets;
  if (!side.shared) return b.data;
  const u32 rank = side.first + min(lane_id(), side.ranks - 1);
  if (args.offers != nullptr) {
    const BufferAddresses& offered = args.offers->addresses;
    return detail::at<char>(__ldcg((is_input ? offered.inputs : offered.outputs) + rank) + args.first);
  }
  const u64 base = detail::at<u64>(b.window.addrs)[rank];
  return base == 0 ? nullptr : detail::at<char>(base + b.offset + args.first);
}

// One tile of the part, as reduce_tile takes it.
struct Tile {
  const Parts& parts;
  uint4* staging;
  u64 offset;
  Cache cache;
  u32 count, targets, bytes, divisor;
  bool aligned;

  __device__ Address source(u32 rank) const { return {parts.sources[rank] + offset, cache}; }

  // Each block starts at another rank, so that the links are evenly loaded.
  template <class Write>
  __device__ void each_target(Write write) const {
    u32 rank = detail::modulo(blockIdx.x, targets);
#pragma unroll 1
    for (u32 turn = 0; turn < targets; ++turn) {
      write(parts.targets[rank] + offset, cache);
      if (++rank == targets) rank = 0;
    }
  }
};

template <class Element>
__device__ inline void move(const ZeroCopyArgs& args, Worker& worker, const Tile& tile) {
  reduce_tile<Element>(args.op, worker, tile);
}

template <>
__device__ inline void move<Bytes>(const ZeroCopyArgs&, Worker& worker, const Tile& tile) {
  const char* src = tile.source(0).pointer;
  each_piece(worker, tile.bytes, [&](u32 pos, u32 bytes) {
    const char* bits = reinterpret_cast<const char*>(u64{!tile.aligned});
    warp_broadcast(src + pos, tile.cache, bytes, bits, [&](auto write) {
      tile.each_target([&](char* target, Cache cache) {
        if (target != src) write(target + pos, cache);
      });
    });
  });
}

// Waits for the peers, and reports whether they all make this call. If not, block 0 says how they differ.
// What they did before their own fence is then visible. Every block needs the answer before it touches a
// peer's buffer, so the barrier's packet carries the fingerprint: to wait for block 0 would cost another
// trip.
__device__ inline bool peer_barrier(const ZeroCopyArgs& args, LLExchange& packets) {
  // Lane i carries word i of the fingerprint. It reads that from the argument, since registers have no index.
  const Fingerprint call = detail::as_compared(args.call);
  const u32 offset = lane_id() * sizeof(u64);
  Word mine = {};
  if (offset < sizeof call) mine.x = reinterpret_cast<const u64*>(&args.call)[lane_id()];
  if (offset == offsetof(Fingerprint, count)) mine.x = call.count;
  if (offset == offsetof(Fingerprint, type)) mine.x = call.type;
  Word words[kRanks];
#pragma unroll
  for (Word& w : words) w = mine;
  packets.send(words, packets.peers());
  if (!packets.receive(words, packets.peers())) return false;
  packets.acquire();
  bool same = true;
#pragma unroll
  for (const Word& w : words) same = same && w.x == mine.x;
  return __all_sync(kAllLanes, same);
}

__device__ inline bool run_barriers(const ZeroCopyArgs& args, Group group, Parts& parts) {
  const Comm& comm = args.comm;
  const detail::Place lane = {lane_id(), static_cast<int>(blockIdx.x)};
  LLExchange packets(comm, blockIdx.x);
  const bool offered = args.offers != nullptr;
  bool ok = !failed(comm);
  char *source = nullptr, *target = nullptr;
  if (ok && lane.peer < comm.size) {
    source = parts.sources[lane.peer] = part_of(args, true);
    target = parts.targets[lane.peer] = part_of(args, false);
    ok = source != nullptr && target != nullptr;
    if (!ok) detail::fail(comm, IBCHAN_FAULT_UNLINKED, lane);
  }
  parts.aligned = __all_sync(kAllLanes, (misalignment(source) | misalignment(target)) == 0);
#pragma unroll 1
  for (int barrier = 0; barrier < 2; ++barrier) {
    const bool entering = barrier == 0;
    if (!entering) {
      group.sync();                // The workers' accesses before the fence.
      if (!offered) admit_next();  // The first barrier has shown that the peers' blocks have started.
    }
    const bool meets = !entering || !offered;
    if (meets) detail::fence();  // Earlier accesses to the buffers before the peers hear of them.
    // An allreduce passes on what it has read, so peers must not end before the host has been asked.
    if (!entering) ok = group.all(ok);
    if (meets) ok = __all_sync(kAllLanes, ok) && peer_barrier(args, packets);
    // The parts, and what the barrier acquired, before the workers' accesses.
    if (entering && !group.all(ok)) return false;
  }
  packets.save();
  if (ok && packets.is_peer(lane.peer)) detail::add(&detail::tally(comm, lane)->posts, 1);
  return ok;
}

template <class Element>
__device__ inline bool work(const ZeroCopyArgs& args, Group group, const Parts& parts, Meter& meter) {
  extern __shared__ __align__(kCacheLine) uint4 staging[];
  if (!group.all(true)) return false;  // The first peer barrier before any access to the buffers.
  const u32 size = args.comm.size, targets = args.targets.ranks, divisor = args.op == Op::kAvg ? size : 1;
  const u32 before = blockIdx.x % args.team * kWorkers;
  Worker worker(before + group.warp(), args.team * kWorkers);
  uint4* const origin = staging - before * kStagingWords;
  const Cache cache = args.team > 1 ? Cache::keep() : Cache::stream();
  const u64 tile = args.tile_bytes, stride = tile * (gridDim.x / args.team);
  meter.time(args.comm, is_bytes<Element> ? Meter::kCopying : Meter::kReducing, [&] {
#pragma unroll 1
    for (u64 at = tile * (blockIdx.x / args.team); at < args.bytes; at += stride) {
      const u32 bytes = min(args.bytes - at, tile);
      move<Element>(args, worker, {parts, origin, at, cache, size, targets, bytes, divisor, parts.aligned});
    }
  });
  group.sync();  // Those accesses before the second peer barrier, and before the host is asked.
  return group.all(threadIdx.x != 0 || detail::heed_host(args.comm, gridDim.x));
}

template <class Element>
__device__ inline void zero_copy(const ZeroCopyArgs& args) {
  __shared__ Parts parts;
  __shared__ Meter meter;
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Group group(0, (kWorkers + 1) * kWarp, 1);
  enter(args.comm);
  if (args.offers != nullptr && !all_offered(args.offers)) return;
  meter.start(args.comm, kThreads - 1);
  const bool ok = warp < kWorkers    ? work<Element>(args, group, parts, meter)
                  : warp == kWorkers ? run_barriers(args, group, parts)
                                     : blockIdx.x != 0 || agree_mapped(args.comm, args.call);
  meter.end(args.comm, args.call, gridDim.x, kWorkers, ok);
}

#define ZERO_COPY(name, Element) \
  IBCHAN_KERNEL(zero_copy_##name, kThreads, ZeroCopyArgs) { zero_copy<Element>(args); }

ZERO_COPY(bytes, Bytes)
IBCHAN_EACH_ELEMENT(ZERO_COPY)

}  // namespace ibchan::kernels
