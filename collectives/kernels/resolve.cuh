// An instruction's lanes, with all worked out that is the same in every round of a call.
#pragma once

#include "fanout.cuh"

namespace ibchan::kernels {

__device__ inline bool is_idle(Usage usage) { return usage.use == Use::kNothing && !usage.signal; }

__device__ inline bool has(const Instruction& in, Flag flag) {
  return (static_cast<u32>(in.flags) & static_cast<u32>(flag)) != 0;
}

// Returns where a chunk starts in its buffer. Go has twins of this function and the next two.
__device__ inline u64 chunk_start(const Tiling& t, u32 c) {
  if (t.offsets != nullptr) return t.offsets[c];
  return t.chunks == 1 ? c * t.shard : c / t.chunks * t.shard + c % t.chunks * t.chunk;
}

__device__ inline u64 chunk_length(const Tiling& t, int extent) {
  if (extent == kWholeExtent || (t.offsets == nullptr && t.chunks == 1)) return t.chunk;
  if (t.offsets != nullptr) return t.offsets[extent + 1] - t.offsets[extent];
  return min(t.chunk, t.shard - min(t.shard, extent % t.chunks * t.chunk));
}

// Returns the length of the tile at offset in a chunk.
__device__ inline u32 tile_bytes(const Tiling& t, u64 length, u64 offset) {
  return min(length - min(length, offset), u64{t.tile});
}

// Reads a record in wide words, all at once.
template <class T>
__device__ inline T whole(const T& record) {
  uint4 words[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    words[i] = reinterpret_cast<const uint4*>(&record)[i];
    asm volatile("" : "+r"(words[i].x), "+r"(words[i].y), "+r"(words[i].z), "+r"(words[i].w));
  }
  T copy;
  memcpy(&copy, words, sizeof copy);
  return copy;
}

struct alignas(16) Resolved {
  // An operand is in the slot of the lane that its kind names, or else one of these.
  static constexpr u32 kBuffer = kWarp, kScratch = kWarp + 1, kFanout = kWarp + 2, kLost = kWarp + 3;

  u64 source, target;  // An address in a buffer or a fanout ring, or an offset.
  u64 move_bytes, from_bytes, to_bytes;
  Move move;
  u32 before_last;  // The bytes of the slot to fill that come before its last part.
  unsigned short from_peer, to_peer;
  Usage from, to;
  unsigned short last_width;  // Of that part.
  unsigned char source_kind, target_kind;
};
static_assert(sizeof(Resolved) == 64);

__device__ inline u64 resolve(const Job& job, const Operand& o, unsigned char& kind) {
  const u64 stride = job.tiling.stride;
  kind = o.place == Place::kScratch  ? Resolved::kScratch
         : o.place == Place::kFanout ? Resolved::kFanout
         : o.place == Place::kSlot   ? o.rank
                                     : Resolved::kBuffer;
  if (o.place == Place::kFanout) return fanout_ring(job, o.rank, o.chunk);
  if (o.place == Place::kSlot) return o.chunk * stride;
  if (o.place == Place::kScratch)
    return (u64{blockIdx.x} * job.scratch_depth * job.scratch_chunks + o.chunk) * stride;
  const bool input = o.place == Place::kInput || o.place == Place::kPeerInput;
  u64 data = reinterpret_cast<u64>(input ? job.input.data : job.output.data);
  if (o.place > Place::kSlot) {
    const u64 part = detail::at<u64>(input ? job.input.window.addrs : job.output.window.addrs)[o.rank];
    if (part == 0) detail::fail(job.comm, IBCHAN_FAULT_UNLINKED, {static_cast<int>(o.rank), -1});
    if (part == 0) kind = Resolved::kLost;
    data = part + (input ? job.input.offset : job.output.offset);
  }
  return data + chunk_start(job.tiling, o.chunk);
}

__device__ inline Resolved resolve(const Job& job, const Lane& lane) {
  Resolved r;
  r.source = resolve(job, lane.source, r.source_kind);
  r.target = resolve(job, lane.target, r.target_kind);
  r.move_bytes = chunk_length(job.tiling, lane.move_extent);
  r.from_bytes = chunk_length(job.tiling, lane.from.extent);
  r.to_bytes = chunk_length(job.tiling, lane.to.parts > 1 ? kWholeExtent : lane.to.extent);
  r.before_last = (max(lane.to.parts, 1) - 1) * job.tiling.stride;
  r.last_width = lane.to.wide ? job.tiling.width : 1;
  r.from_peer = lane.from.peer;
  r.to_peer = lane.to.peer;
  r.from = lane.from.usage;
  r.to = lane.to.usage;
  // Each block starts at another move and target, so that the links are evenly loaded.
  r.move = lane.move;
  r.move.turn = detail::modulo(blockIdx.x, max(lane.move.targets, 1));
  r.move.position = detail::modulo(lane.move.position + blockIdx.x, max(lane.moves, 1));
  return r;
}

}  // namespace ibchan::kernels
