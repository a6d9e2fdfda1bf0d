// What the warps of the executor pass each other in shared memory.
#pragma once

#include "reduce.cuh"
#include "resolve.cuh"

namespace ibchan::kernels {

// A move, with its length in this round. Reading shared memory queues behind the block's loads and stores,
// so what a worker needs first comes in one go.
struct alignas(16) Work {
  Address source, target;
  u32 bytes;
  Move move;
};

// What the poster does for one end once the workers are done.
struct alignas(8) PendingPost {
  detail::Mark mark;
  u32 bytes;
  enum Kind : u32 { kNone, kStore, kPost } kind;
};

// Whose fingerprints have been found equal to this rank's, of the peers that it receives from.
enum Agreed : unsigned char { kWithNone, kWithMapped, kWithAll };

struct alignas(16) Heading {
  u32 moves;
  u32 pieces;  // In the longest move if they are copies, and zero if they are reductions.
  bool ok;
  Agreed needs;
  bool last;
};

// One instruction in one round.
struct Stage : detail::StageBarriers {
  Heading heading;
  u64 offset;
  u32 first_lane, channel;
  Address sources[kWarp], targets[kWarp];
  Work work[kWarp];
  PendingPost from[kWarp], to[kWarp];
};

constexpr u32 kStages = 4;

// A run of the waiter's instructions, and their lanes.
struct InstructionCache {
  Instruction instructions[kCachedInstructions];
  Resolved lanes[kCachedLanes];
};

// A warp group's part of shared memory. Staging follows, and is slower unless it starts on a line.
struct alignas(kCacheLine) GroupMemory {
  Stage stages[kStages];
  InstructionCache cache;
};
static_assert(sizeof(GroupMemory) == kGroupBytes, "change groupBytes in Go");

// What the groups of a block know of each other.
struct ProgressFlags {
  u32 progress[kMaxGroups];  // Instructions whose work is done.
  u32 agreed, failed;
  u32 first_channel;

  // The work or the agreement that a word reports, before what those who await it do next.
  __device__ static void set(u32& word, u32 value) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(address(word)), "r"(value) : "memory");
  }

  __device__ bool ok() const { return get(failed) == 0; }

  // Waits until word reaches want. It needs no deadline: those who raise it have one, or fail the block.
  __device__ bool await(const u32& word, u32 want) const {
    while (static_cast<int>(get(word) - want) < 0) {
      if (!ok()) return false;
      __nanosleep(20);
    }
    return true;
  }

 private:
  __device__ static u32 address(const u32& word) { return __cvta_generic_to_shared(&word); }

  __device__ static u32 get(const u32& word) {
    u32 value;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(address(word)) : "memory");
    return value;
  }
};

// A group's stages, taken in turn.
class Stages {
 public:
  __device__ explicit Stages(Stage* stages) : stages_(stages) {}
  __device__ Stage& stage() const { return stages_[count_ % kStages]; }
  __device__ u32 phase() const { return count_ / kStages; }
  __device__ u32 advance() { return ++count_; }

 private:
  Stage* stages_;
  u32 count_ = 0;
};

}  // namespace ibchan::kernels
