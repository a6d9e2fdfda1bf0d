// The sum on any transport, by the channels. A block drives one channel, and leaves its tokens' sums in dst.
#pragma once

#include "normalize.cuh"

namespace ibchan::kernels {

// As many bytes as the rings hold at once, so that all ranks can send before any receives. Each rank owns a
// shard of them, adds all ranks' inputs for it in order, and sends the others the sum.
struct Round {
  u64 first;
  u32 shard_bytes;
  u64 end;

  // Calls f(place in the slot, place in the buffers) for this thread's words of a rank's shard.
  template <class F>
  __device__ void each_word(Worker& worker, Step step, u32 rank, F f) const {
    const u64 start = first + u64{rank} * shard_bytes + step.offset;
    worker.each((step.bytes + kRowBytes - 1) / kRowBytes, [&](u32 row) {
      const u32 pos = row * kRowBytes + lane_id() * kWordBytes;
      if (pos < step.bytes && start + pos < end) f(pos, start + pos);
    });
  }

  // Calls f(slot, place in the buffers, bytes) for this warp's parts of each peer's slot, which holds the
  // shard of owner(peer).
  template <class Owner, class F>
  __device__ void each_part(const Comm& comm, Worker& worker, Step step, Owner owner, F f) const {
#pragma unroll 1
    for (u32 peer = 0; peer < comm.size; ++peer) {
      const u64 start = first + u64{owner(peer)} * shard_bytes + step.offset;
      if (peer == comm.rank || start >= end) continue;
      const u32 bytes = min(end - start, u64{step.bytes});
      worker.each((bytes + kCopyBytes - 1) / kCopyBytes, [&](u32 part) {
        const u32 pos = part * kCopyBytes;
        f(step.slots[peer] + pos, start + pos, min(bytes - pos, kCopyBytes));
      });
    }
  }
};

template <class Element>
__device__ inline bool all_reduce(const Args& args, Round round, bool compares) {
  __shared__ Pipeline pipeline;
  const Comm& comm = args.comm;
  const Tiles tiles = {0, comm.slot_bytes, round.shard_bytes, comm.slot_bytes};
#pragma unroll 1
  for (int shot = 0; shot < 2; ++shot) {
    const char* source = shot == 0 ? args.src : args.dst;
    const auto send = [&](Worker& worker, Step step) {
      const auto owner = [&](u32 peer) { return shot == 0 ? peer : comm.rank; };
      round.each_part(comm, worker, step, owner, [&](char* slot, u64 at, u32 bytes) {
        warp_copy(slot, Cache::keep(), source + at, Cache::keep(), bytes);
      });
    };
    const auto reduce = [&](Step step, u32 pos, u64 at) {
      const auto input = [&](u32 rank) {
        return load<uint4>(rank == comm.rank ? args.src + at : step.slots[rank] + pos, Cache::keep());
      };
      Wide<Element> wide(input(0));
#pragma unroll 4
      for (u32 rank = 1; rank < comm.size; ++rank) wide.add(input(rank));
      store(args.dst + at, wide.narrow(), Cache::keep());
    };
    const auto receive = [&](Worker& worker, Step step) {
      if (shot == 0)
        return round.each_word(worker, step, comm.rank, [&](u32 pos, u64 at) { reduce(step, pos, at); });
      const auto owner = [](u32 peer) { return peer; };
      round.each_part(comm, worker, step, owner, [&](char* slot, u64 at, u32 bytes) {
        warp_copy(args.dst + at, Cache::keep(), slot, Cache::keep(), bytes);
      });
    };
    const auto check = [&] { return !compares || shot != 0 || agree(comm, args.call); };
    // Each call ends with a barrier, which puts its stores to dst before the next one's loads.
    if (!pipeline.send(comm, Group::block(), blockIdx.x, tiles, send) ||
        !pipeline.recv(comm, Group::block(), blockIdx.x, tiles, receive, check))
      return false;
  }
  return true;
}

template <class Element>
__device__ inline void by_channels(const Args& args) {
  const Comm& comm = args.comm;
  enter(comm);
  const u64 most = u64{comm.size} * comm.depth * comm.slot_bytes, unit = comm.size * kWordBytes;
  u64 first = block_offset(args);
  const u64 end = first + u64{block_tokens(args)} * args.token_bytes;
#pragma unroll 1
  do {  // An empty call has a round too, in which it is compared.
    const u64 bytes = min(end - first, most);
    const Round round = {first, static_cast<u32>((bytes + unit - 1) / unit * kWordBytes), first + bytes};
    if (!all_reduce<Element>(args, round, first == 0)) return;
    first += bytes;
  } while (first != end);

  const auto sum = [&](const Piece& piece, Words& words) {
    piece.load(args.dst, words);
    return true;
  };
  if (threadIdx.x < args.workers * kWarp) normalize<Element>(args, sum);
}

}  // namespace ibchan::kernels
