// The warp that runs ahead of a group's work: it reads instructions, waits for what they need, a lane to a
// peer, and turns their operands into addresses.
#pragma once

#include "stage.cuh"

namespace ibchan::kernels {

class Waiter {
 public:
  __device__ Waiter(const Job& job, Board& board, Desk& desk, u32 group)
      : job_(job), board_(board), desk_(desk), stages_(desk.stages), crew_(job.crews[group]) {}

  __device__ void run() {
    const u64 rounds = job_.tiles > blockIdx.x ? (job_.tiles - blockIdx.x - 1) / gridDim.x + 1 : 0;
    const u64 iterations = rounds == 0 ? 0 : rounds + job_.lag;
    if (crew_.instructions != 0) fetch(0);
    bool ok = job_.gates == nullptr || board_.await(board_.agreed, 1);

    u64 iteration = 0;
    u32 i = 0;
#pragma unroll 1
    while (ok && iterations != 0 && crew_.instructions != 0) {
      const u64 now = iteration, round = iteration - desk_.instruction.lag;
      const u32 current = i;
      // After the last iteration come the closing instructions.
      if (++i == crew_.instructions && ++iteration < iterations) i = 0;
      const bool last = i == crew_.instructions + crew_.closing_instructions;
      ok = (current != 0 || await_scratch(now)) &&
           prepare(now, round, desk_.instruction.closing || round < rounds, last);
      if (ok && last) return;
      if (ok && i != current) fetch(i);
    }
    if (!ok) Board::set(board_.failed, 1);
    Stage& stage = claim();
    __syncwarp();  // Lane 0 may have said otherwise.
    stage.ok = false;
    stage.cleared.arrive();
  }

 private:
  __device__ void fetch(u32 i) {
    const Instruction& in = job_.instructions[crew_.first_instruction + i];
    if (lane_id() == 0) desk_.instruction = in;
    const uint4* from = reinterpret_cast<const uint4*>(job_.lanes + in.first_lane + lane_id());
    uint4* to = reinterpret_cast<uint4*>(desk_.lanes + lane_id());
    const bool used = lane_id() < in.lanes;
#pragma unroll
    for (int word = 0; word < sizeof(Lane) / sizeof(uint4); ++word) to[word] = used ? from[word] : uint4{};
    __syncwarp();
  }

  __device__ Stage& claim() {
    Stage& stage = stages_.stage();
    stage.retired.wait(stages_.phase() - 1);  // A new barrier counts as past the phase before its first.
    return stage;
  }

  // A round's scratch is free once every group is through with the round that had it before.
  __device__ bool await_scratch(u64 iteration) const {
    const u32 lead = job_.scratch_depth - job_.lag, g = lane_id();
    const bool waits = job_.scratch_chunks != 0 && iteration >= lead && g < job_.groups;
    return __all_sync(kAllLanes, !waits || board_.await(board_.progress[g],
                                                        (iteration - lead + 1) * job_.crews[g].instructions));
  }

  __device__ bool await_steps(const Instruction& in, u64 iteration) const {
    bool ok = true;
#pragma unroll
    for (int g = 0; g < kMaxGroups; ++g) {
      if (in.after[g] == 0) continue;
      ok = ok && board_.await(board_.progress[g],
                              (iteration - in.ago[g]) * job_.crews[g].instructions + in.after[g]);
    }
    return ok;
  }

  // An instruction that lags has nothing to do at first, and the others nothing at the end. It still takes a
  // stage, which counts as progress.
  __device__ bool prepare(u64 iteration, u64 round, bool active, bool last) {
    const u32 me = lane_id();
    const Instruction& in = desk_.instruction;
    const Lane& lane = desk_.lanes[me];
    const u64 offset = (round * gridDim.x + blockIdx.x) * job_.cut.tile;
    const int channel = blockIdx.x * job_.channels + in.channel;
    Stage& stage = claim();
    stage.from[me].kind = stage.to[me].kind = Duty::kNone;
    if (me == 0) {
      stage.ok = true;
      stage.receives = in.receives;
      stage.last = last;
      stage.moves = active ? in.moves : 0;
      stage.first_lane = in.first_lane;
      stage.channel = channel;
      stage.offset = offset;
    }
    if (active) {
      char *from = nullptr, *to = nullptr;
      bool ok = job_.cut.skips(lane.from, offset) ||
                receive(lane.from, channel, in.passes_on, from, stage.from[me]);
      if (ok && !job_.cut.skips(lane.to, offset)) ok = send(lane.to, channel, in.passes_on, to, stage.to[me]);
      if (!__all_sync(kAllLanes, ok && await_steps(in, iteration))) return false;

      stage.to[me].bytes = job_.cut.slot_bytes(lane.to, offset);
      stage.sources[me] = locate(lane.source, from, round, offset, ok);
      stage.targets[me] = locate(lane.target, to, round, offset, ok);
      const Move& m = lane.move;
      stage.work[me] = {
          job_.cut.bytes(m.extent, offset), m.first_source, m.sources, m.first_target, m.targets, m.action};
      stage.streamed_sources = __ballot_sync(kAllLanes, streams(lane.source));
      stage.streamed_targets = __ballot_sync(kAllLanes, streams(lane.target));
      if (!__all_sync(kAllLanes, ok)) return false;
    }
    stage.cleared.arrive();
    stages_.advance();
    return true;
  }

  __device__ bool receive(const End& end, int channel, bool passes_on, char*& slot, Duty& duty) const {
    detail::RecvCursor cursor(job_.comm);
    cursor.open(end.peer, channel);
    if (!(end.signal ? cursor.wait_for_signals(1) : cursor.wait())) return false;
    slot = cursor.slot();
    if (end.signal && !passes_on) return true;  // The step's last instruction counts it.
    if (!end.signal && passes_on) {
      duty = {cursor.mark(), 0, cursor.mapped() ? Duty::kStore : Duty::kPost};
      cursor.advance();
    }
    cursor.save();
    return true;
  }

  __device__ bool send(const End& end, int channel, bool passes_on, char*& slot, Duty& duty) const {
    detail::SendCursor cursor(job_.comm);
    cursor.open(end.peer, channel);
    const bool fills = end.use == Use::kSlot || end.use == Use::kPost;
    // A mapped peer needs no flush: the poster's later releases cover the workers' stores.
    if (!(fills ? cursor.wait() : cursor.wait_for_room(end.use == Use::kFlush ? 1 : job_.comm.queue_depth)))
      return false;
    slot = cursor.slot();
    if (passes_on && end.use != Use::kFlush) {
      duty = {fills ? cursor.mark() : cursor.mark_put(end.signal), 0,
              cursor.mapped() ? Duty::kStore : Duty::kPost};
      if (fills) cursor.advance();
    }
    cursor.save();
    return true;
  }

  __device__ static bool streams(const Operand& o) {
    return o.place != Place::kSlot && o.place != Place::kScratch;
  }

  // All lanes call this. slot is that of the lane's own end.
  __device__ char* locate(const Operand& o, char* slot, u64 round, u64 offset, bool& ok) const {
    slot = reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(slot), o.rank));
    const u64 tile = job_.cut.tile;
    if (o.place == Place::kNone) return nullptr;
    if (o.place == Place::kSlot) return slot + o.chunk * tile;
    if (o.place == Place::kScratch) {
      const u64 copy = blockIdx.x * job_.scratch_depth + round % job_.scratch_depth;
      return job_.scratch + (copy * job_.scratch_chunks + o.chunk) * tile;
    }
    const Buffer& buffer =
        o.place == Place::kInput || o.place == Place::kPeerInput ? job_.input : job_.output;
    char* data = buffer.data;
    if (o.place > Place::kSlot) {
      const u64 part = detail::at<u64>(buffer.window.addrs)[o.rank];
      if (part == 0) detail::fail(job_.comm, IBCHAN_FAULT_UNLINKED, {static_cast<int>(o.rank), -1});
      ok = ok && part != 0;
      data = reinterpret_cast<char*>(part + buffer.offset);
    }
    return data + job_.cut.start(o.chunk) + offset;
  }

  const Job& job_;
  Board& board_;
  Desk& desk_;
  Stages stages_;
  const Crew& crew_;
};

}  // namespace ibchan::kernels
