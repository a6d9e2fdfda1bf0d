// A rank's plan as the executor reads it, and the call that it runs for. These mirror encode.go and
// gpu_plan.go.
#pragma once

#include <ibchan/ibchan.cuh>

#include "element.cuh"

namespace ibchan::kernels {

constexpr int kMaxGroups = 4;
constexpr int kWhole = -1;  // The extent of something that no chunk of a buffer measures.

enum class Place : unsigned char { kNone, kInput, kOutput, kScratch, kSlot, kPeerInput, kPeerOutput };
enum class Use : unsigned char { kNone, kSlot, kPost, kPut, kFlush };
enum class Action : unsigned char { kNone, kCopy, kAccumulate, kReduce, kMulticast };

struct Operand {
  u32 chunk;  // Or the part of a slot.
  u32 rank;   // Or the lane that has the slot's end.
  Place place;
};

struct End {
  u32 peer;
  int extent;
  unsigned short parts;
  Use use;
  bool signal;

  __device__ bool idle() const { return use == Use::kNone && !signal; }
};

// Sources and targets are ranges of lanes.
struct Move {
  int extent;
  unsigned char first_source, sources, first_target, targets;
  Action action;
};

// An instruction's lists lie side by side, so that a warp reads them all at once.
struct alignas(16) Lane {
  End from, to;
  Operand source, target;
  Move move;
  Operand nic_source;  // Of a post or a put.
  u32 nic_target;
};
static_assert(sizeof(Lane) == 80);

// A step, or as much of one as the lanes of a warp hold.
struct alignas(16) Instruction {
  u32 first_lane;
  unsigned short channel;
  unsigned char lanes, moves, lag;
  bool passes_on;  // It is its step's last, and gives up the slots.
  bool receives, closing;
  // By group: how many instructions of an iteration must have ended, and how many iterations ago.
  u32 after[kMaxGroups];
  unsigned char ago[kMaxGroups];
};
static_assert(sizeof(Instruction) == 32);

struct Crew {
  u32 first_instruction, instructions, closing_instructions;
  unsigned short first_warp, workers;
  u32 staging;  // Its offset in shared memory, if it reduces.
};

// See cut in Go.
struct Cut {
  const u64* offsets;
  u64 shard, chunk;
  u32 chunks, tile;

  __device__ u64 start(u32 c) const {
    if (offsets != nullptr) return offsets[c];
    return chunks == 1 ? c * shard : c / chunks * shard + c % chunks * chunk;
  }

  __device__ u32 bytes(int extent, u64 offset) const {
    long long length = chunk;
    if (extent != kWhole && offsets != nullptr) {
      length = offsets[extent + 1] - offsets[extent];
    } else if (extent != kWhole && chunks != 1) {
      length = min(length, static_cast<long long>(shard - extent % chunks * chunk));
    }
    return max(min(length - static_cast<long long>(offset), static_cast<long long>(tile)), 0ll);
  }

  __device__ bool skips(const End& end, u64 offset) const {
    return end.idle() || (offsets != nullptr && bytes(end.extent, offset) == 0);
  }

  __device__ u32 slot_bytes(const End& end, u64 offset) const {
    return end.parts <= 1 ? bytes(end.extent, offset) : (end.parts - 1) * tile + bytes(kWhole, offset);
  }
};

// A caller's buffer, and where it lies in its window if it is registered.
struct Buffer {
  char* data;
  Window window;
  u64 offset;
};

struct Job {
  Comm comm;
  Fingerprint call;
  Buffer input, output;
  Cut cut;
  const Instruction* instructions;
  const Lane* lanes;
  const u32* peers;
  // If peers' buffers are used, a word for each block, by which block 0 says that the ranks agree.
  u32* gates;
  char* scratch;
  u64 tiles;  // In the longest chunk.
  u32 peer_count, groups, channels, lag, scratch_chunks, scratch_depth;
  u32 misalignment;  // The low bits of all addresses of chunks.
  Op op;
  Crew crews[kMaxGroups];
};
static_assert(sizeof(Job) == 400);

}  // namespace ibchan::kernels
