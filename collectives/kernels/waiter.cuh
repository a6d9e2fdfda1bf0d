// The warp that runs ahead of a group's work: it reads instructions, waits for what they need, a lane to a
// peer, and turns their operands into addresses.
//
// Its reads of any memory queue behind the workers' loads and stores, so a round makes few of them in a row:
// ends stay open in registers, and all that is the same in every round is worked out once.
#pragma once

#include "stage.cuh"

namespace ibchan::kernels {

// The calling warp copies a run of instructions to the cache, and resolves their lanes.
__device__ inline void fetch(const Job& job, const WarpGroup& warp_group, InstructionCache& cache, Run run,
                             u32 first_channel) {
  const u32 me = lane_id();
  Instruction in = {};
  if (me < run.instructions) in = whole(job.instructions[warp_group.first_instruction + run.first + me]);
#pragma unroll 1
  for (u32 n = me; n < run.lanes; n += kWarp)
    cache.lanes[n] = resolve(job, whole(job.lanes[run.first_lane + n]));
  in.channel += first_channel;
  if (me < run.instructions) cache.instructions[me] = in;
  __syncwarp();  // Each lane's stores to the cache before the others' reads.
}

// Fetches the run that starts at the i'th instruction. Only long programs come here.
__device__ inline Run fetch_next(const Job& job, u32 group, InstructionCache& cache, u32 i,
                                 u32 first_channel) {
  const Instruction& in = job.instructions[job.warp_groups[group].first_instruction + i];
  const Run run = {i, in.first_lane, in.run_instructions, in.run_lanes};
  fetch(job, job.warp_groups[group], cache, run, first_channel);
  return run;
}

// A group that only stores to mapped peers, or only reads from them, has ends that fit its registers.
template <Direction kDirection>
class Waiter {
 public:
  __device__ Waiter(const Job& job, ProgressFlags& flags, GroupMemory& memory, u32 group)
      : job_(job),
        flags_(flags),
        cache_(memory.cache),
        stages_(memory.stages),
        warp_group_(job.warp_groups[group]),
        from_(job.comm),
        to_(job.comm),
        group_(group),
        run_(warp_group_.opening) {}

  __device__ void run() {
    const u32 instructions = warp_group_.instructions, all = instructions + warp_group_.closing_instructions;
    const u32 rounds = job_.full_rounds + (blockIdx.x < job_.last_tiles);
    const u32 iterations = rounds + job_.lag;
    bool ok = true;
    u32 iteration = 0;
#pragma unroll 1
    for (u32 i = 0; ok && rounds != 0 && instructions != 0;) {
      if (__builtin_expect(i - run_.first >= run_.instructions, 0)) {
        close_ends();  // This frees their registers.
        run_ = fetch_next(job_, group_, cache_, i, flags_.first_channel);
      }
      const Instruction in = whole(cache_.instructions[i - run_.first]);
      const u32 now = iteration, round = iteration - in.lag;
      if (i == 0) ok = await_turn(now);
      if (!ok) break;
      // After the last iteration come the closing instructions.
      if (++i == instructions && ++iteration < iterations) i = 0;
      ok = prepare(in, now, round, has(in, Flag::kClosing) || round < rounds, i == all);
      if (!ok || i != all) continue;
      if (kDirection != Direction::kMappedSends && job_.roomy) admit_next();
      return close_ends();
    }
    if (!ok) ProgressFlags::set(flags_.failed, 1);
    Stage& stage = claim();
    __syncwarp();  // Lane 0's store of the heading before this one, which overrides it.
    stage.heading.ok = false;
    stage.cleared.arrive();
  }

 private:
  __device__ void close_ends() {
    from_.close();
    to_.close();
  }

  __device__ Stage& claim() {
    Stage& stage = stages_.stage();
    stage.retired.wait(stages_.phase() - 1);  // A new barrier counts as past the phase before its first.
    return stage;
  }

  // Peers' buffers are open once the ranks agree, and a round's scratch is free once every group is through
  // with the round that had it before.
  __device__ bool await_turn(u32 iteration) const {
    if (job_.gates != nullptr && iteration == 0 && !flags_.await(flags_.agreed, kWithAll)) return false;
    const u32 lead = job_.scratch_depth - job_.lag, g = lane_id();
    if (job_.scratch_chunks == 0 || iteration < lead) return true;
    return __all_sync(kAllLanes, g >= job_.groups ||
                                     flags_.await(flags_.progress[g],
                                                  (iteration - lead + 1) * job_.warp_groups[g].instructions));
  }

  // Lane g waits for group g.
  __device__ bool await_steps(u32 index, u32 iteration) const {
    const Instruction& in = cache_.instructions[index];
    const u32 g = lane_id();
    return g >= kMaxGroups || in.after[g] == 0 ||
           flags_.await(flags_.progress[g],
                        (iteration - in.ago[g]) * job_.warp_groups[g].instructions + in.after[g]);
  }

  // An instruction that lags has nothing to do at first, and the others nothing at the end. It still takes a
  // stage, which counts as progress.
  __device__ bool prepare(const Instruction& in, u32 iteration, u32 round, bool active, bool last) {
    const u32 me = lane_id();
    Resolved lane = {};
    if (active && me < in.lanes) lane = whole(cache_.lanes[in.first_lane - run_.first_lane + me]);
    const u64 offset = (u64{round} * gridDim.x + blockIdx.x) * job_.tiling.tile;
    const int channel = in.channel;
    const bool uneven = job_.tiling.offsets != nullptr;
    const bool receives = kDirection != Direction::kMappedSends && !is_idle(lane.from) &&
                          !(uneven && offset >= lane.from_bytes);
    const bool sends =
        kDirection != Direction::kMappedReceives && !is_idle(lane.to) && !(uneven && offset >= lane.to_bytes);
    if (__builtin_expect(receives && !from_.is_open(), 0)) from_.open(lane.from_peer, channel);
    if (__builtin_expect(sends && !to_.is_open(), 0)) to_.open(lane.to_peer, channel);
    if (kDirection != Direction::kAny) {
      from_.assume_mapped();
      to_.assume_mapped();
    }

    // Addresses come first, so that nothing is left to do when the data arrives.
    Stage& stage = claim();
    Work& work = stage.work[lane.move.position];
    const bool moves = lane.move.action != Action::kNone;
    Address address = stage.sources[me] =
        locate(lane.source, lane.source_kind, {from_.slot(), Cache::stream()}, round, offset);
    address = shuffle(address, lane.move.first_source);
    if (moves) work.source = address;
    address = stage.targets[me] =
        locate(lane.target, lane.target_kind, {to_.slot(), Cache::keep()}, round, offset);
    address = shuffle(address, lane.move.first_target + lane.move.turn);
    if (moves) {
      work.target = address;
      work.bytes = tile_bytes(job_.tiling, lane.move_bytes, offset);
      work.move = lane.move;
    }
    if (me == 0) {
      const u32 pieces =
          has(in, Flag::kCopies)
              ? (tile_bytes(job_.tiling, job_.tiling.chunk, offset) + kCopyBytes - 1) / kCopyBytes
              : 0;
      // Copies of nothing must not pass for reductions.
      const u32 count = active && (pieces != 0 || !has(in, Flag::kCopies)) ? in.moves : 0;
      const u32 needs = has(in, Flag::kReceives) + has(in, Flag::kReceivesByNIC);
      stage.heading = {count, pieces, true, static_cast<Agreed>(needs), last};
      stage.offset = offset;
      stage.first_lane = in.first_lane;
      stage.channel = channel;
    }
    stage.from[me].kind = stage.to[me].kind = PendingPost::kNone;
    const u32 bytes = stage.to[me].bytes =
        lane.before_last + lane.last_width * tile_bytes(job_.tiling, lane.to_bytes, offset);

    bool ok = lane.source_kind != Resolved::kLost && lane.target_kind != Resolved::kLost;
    ok = ok && (!sends || send(lane.to, in, bytes, stage.to[me]));
    if (active && has(in, Flag::kFollows)) ok = ok && await_steps(in.index - run_.first, iteration);
    ok = ok && (!receives || receive(lane.from, in, stage.from[me]));
    if (!__all_sync(kAllLanes, ok)) return false;
    if (!warp_group_.keeps_ends) close_ends();
    stage.cleared.arrive();
    stages_.advance();
    return true;
  }

  __device__ bool receive(Usage end, const Instruction& in, PendingPost& pending) {
    if (has(in, Flag::kWaits) && !(end.signal ? from_.wait_for_signals(1) : from_.wait())) return false;
    if (has(in, Flag::kPassesOn) && !end.signal) {
      pending.mark = from_.mark();
      pending.kind = from_.mapped() ? PendingPost::kStore : PendingPost::kPost;
      from_.advance();
    }
    return from_.ok();
  }

  __device__ bool send(Usage end, const Instruction& in, u32 bytes, PendingPost& pending) {
    const bool fills = end.use == Use::kSlot || end.use == Use::kPost;
    // A mapped peer needs no flush: the poster's later releases cover the workers' stores.
    const u32 outstanding = fills ? job_.comm.depth : end.use == Use::kFlush ? 1 : job_.comm.queue_depth;
    if (has(in, Flag::kWaits) && !((!fills || to_.wait_for_credit()) && to_.await_queue(outstanding)))
      return false;
    if (has(in, Flag::kPassesOn) && end.use != Use::kFlush) {
      pending.mark = fills ? to_.mark() : to_.mark_put(end.signal);
      pending.kind = to_.mapped() ? PendingPost::kStore : PendingPost::kPost;
      if (to_.ok() && to_.mapped()) to_.count(fills ? bytes : 0);
      if (fills) to_.advance();
    }
    return to_.ok();
  }

  __device__ static char* shuffle(char* p, u32 lane) {
    return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(p), lane));
  }

  __device__ static Address shuffle(Address a, u32 lane) {
    return {shuffle(a.pointer, lane), {__shfl_sync(kAllLanes, a.cache.policy, lane)}};
  }

  // All lanes call this. slot is that of the lane's own end.
  __device__ Address locate(u64 base, u32 kind, Address slot, u32 round, u64 offset) const {
    char* start = shuffle(slot.pointer, kind);
    if (kind == Resolved::kBuffer) return {reinterpret_cast<char*>(base + offset), Cache::stream()};
    if (kind == Resolved::kScratch) {
      start = job_.scratch +
              u64{detail::modulo(round, job_.scratch_depth)} * job_.scratch_chunks * job_.tiling.stride;
    } else if (kind == Resolved::kFanout) {
      start = reinterpret_cast<char*>(detail::modulo(round, job_.comm.depth) * job_.comm.slot_bytes);
    }
    return {start + base, kind < kWarp ? slot.cache : Cache::keep()};
  }

  const Job& job_;
  ProgressFlags& flags_;
  InstructionCache& cache_;
  Stages stages_;
  const WarpGroup& warp_group_;
  detail::RecvCursor from_;
  detail::SendCursor to_;
  const u32 group_;
  Run run_;  // The run that is in the cache.
};

}  // namespace ibchan::kernels
