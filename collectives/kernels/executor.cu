// The GPU executor of plans. A block runs one copy of a rank's plan, and each of the plan's groups has warps
// of its own: a waiter, a poster, and workers that only move data.
#include "reduce.cuh"
#include "waiter.cuh"

namespace ibchan::kernels {

constexpr int kMaxThreads = 640;

__device__ inline Cache cache_of(u32 streamed, u32 lane) {
  return streamed >> lane & 1 ? Cache::kStream : Cache::kKeep;
}

// A move as reduce_tile takes it.
struct PlannedReduction {
  const Stage& stage;
  Work work;
  uint4* staging;
  u32 count, bytes, divisor;
  bool aligned;

  __device__ const char* source(u32 i) const { return stage.sources[work.first_source + i]; }
  __device__ Cache cache(u32 i) const { return cache_of(stage.streamed_sources, work.first_source + i); }

  template <class Write>
  __device__ void each_target(Write write) const {
#pragma unroll 1
    for (u32 i = work.first_target; i < work.first_target + work.targets; ++i) {
      write(stage.targets[i], cache_of(stage.streamed_targets, i));
    }
  }
};

__device__ inline void copy(const Job& job, const Stage& stage, const Work& work, Worker& worker) {
  const char* const source = stage.sources[work.first_source];
  const Cache cache = cache_of(stage.streamed_sources, work.first_source);
  worker.each((work.bytes + kCopyBytes - 1) / kCopyBytes, [&](u32 piece) {
    u32 pos = piece * kCopyBytes, bytes = min(work.bytes - pos, kCopyBytes);
    if (work.action == Action::kMulticast) {
      // The first target is this rank's own. What the switch cannot take goes to each rank in turn.
      const u64 offset = stage.targets[work.first_target] + pos - job.output.data + job.output.offset;
      const u32 done = warp_multicast(job.output.window, offset, source + pos, bytes);
      pos += done;
      bytes -= done;
    }
    const char* bits = reinterpret_cast<const char*>(u64{job.misalignment | pos % 16});
    warp_broadcast(source + pos, cache, bytes, bits, [&](auto write) {
      // Each block starts at another, so that the links are evenly loaded.
      u32 turn = work.targets == 1 ? 0 : blockIdx.x % work.targets;
#pragma unroll 1
      for (u32 n = 0; n < work.targets; ++n) {
        const u32 i = work.first_target + turn;
        if (stage.targets[i] != source) write(stage.targets[i] + pos, cache_of(stage.streamed_targets, i));
        if (++turn == work.targets) turn = 0;
      }
    });
  });
}

// Stands for the element of a plan that reduces nothing.
struct Bytes {};

template <class Element>
__device__ inline void reduce(const Job& job, const Stage& stage, const Work& work, Worker& worker,
                              uint4* staging) {
  const u32 divisor = job.op == Op::kAvg && work.action == Action::kReduce ? job.comm.size : 1;
  const PlannedReduction r = {stage, work, staging, work.sources, work.bytes, divisor, job.misalignment == 0};
  reduce_tile<SharedStaged, Element>(worker, r, job.op);
}

template <>
__device__ inline void reduce<Bytes>(const Job&, const Stage&, const Work&, Worker&, uint4*) {}

template <class Element>
__device__ inline void work(const Job& job, Stages stages, Worker worker, uint4* staging) {
  for (bool last = false; !last; stages.advance()) {
    Stage& stage = stages.stage();
    stage.cleared.wait(stages.phase());
    if (!stage.ok) return;
    last = stage.last;
    const u32 moves = stage.moves;
    u32 m = moves > 1 ? blockIdx.x % moves : 0;
#pragma unroll 1
    for (u32 n = 0; n < moves; ++n) {
      const Work work = stage.work[m];
      if (work.action == Action::kAccumulate || work.action == Action::kReduce) {
        reduce<Element>(job, stage, work, worker, staging);
      } else {
        copy(job, stage, work, worker);
      }
      if (++m == moves) m = 0;
    }
    stage.worked.arrive();
  }
}

// Has the NIC carry out a lane's duties. It is out of line, so that the loops for mapped peers stay small.
__device__ __noinline__ void post_duties(const Job& job, u32 first_lane, int channel, u64 offset, Duty credit,
                                         Duty delivery) {
  const Lane& lane = job.lanes[first_lane + lane_id()];
  if (credit.kind == Duty::kPost) {
    detail::RecvCursor cursor(job.comm);
    cursor.open(lane.from.peer, channel);
    cursor.rewind(credit.mark);
    cursor.publish(0);
  }
  if (delivery.kind != Duty::kPost) return;
  detail::SendCursor cursor(job.comm);
  cursor.open(lane.to.peer, channel);
  cursor.rewind(delivery.mark);
  const Buffer& source = lane.nic_source.place == Place::kInput ? job.input : job.output;
  const u64 from = source.offset + job.cut.start(lane.nic_source.chunk) + offset;
  if (lane.to.use == Use::kSlot) {
    cursor.publish(delivery.bytes);
  } else if (lane.to.use == Use::kPost) {
    cursor.publish_from(source.window, from, delivery.bytes);
  } else {
    const u64 to = job.output.offset + job.cut.start(lane.nic_target) + offset;
    cursor.put(job.output.window, to, source.window, from, lane.to.use == Use::kPut ? delivery.bytes : 0,
               lane.to.signal);
  }
}

__device__ inline void post(const Job& job, Board& board, Stages stages, u32 group) {
  bool agreed = false, ok = true;
  for (bool last = false; !last;) {
    Stage& stage = stages.stage();
    stage.cleared.wait(stages.phase());
    if (!stage.ok) return;
    last = stage.last;
    const Duty credit = stage.from[lane_id()], delivery = stage.to[lane_id()];
    const u32 first_lane = stage.first_lane, channel = stage.channel;
    const u64 offset = stage.offset;
    // Nothing that came from a rank which disagrees is passed on. The stages still turn, so that all can
    // leave.
    if (stage.receives && !agreed) {
      ok = __all_sync(kAllLanes, board.await(board.agreed, 1));
      agreed = true;
    }
    if (job.crews[group].workers != 0) stage.worked.wait(stages.phase());
    stage.retired.arrive();
    const u32 done = stages.advance();
    if (!ok) continue;
    if (lane_id() == 0) Board::set(board.progress[group], done);
    if (credit.kind == Duty::kStore) detail::RecvCursor::store(credit.mark);
    if (delivery.kind == Duty::kStore) detail::SendCursor::store(delivery.mark);
    if (credit.kind == Duty::kPost || delivery.kind == Duty::kPost) {
      post_duties(job, first_lane, channel, offset, credit, delivery);
    }
    __syncwarp();  // Another lane may post to the same queue next.
  }
}

// Block 0 compares the call with the peers'. If the plan reaches into their buffers, the other blocks wait
// for that, which also tells them that those buffers are ready.
__device__ inline bool agree_on(const Job& job) {
  if (blockIdx.x == 0) {
    if (!agree(job.comm, job.call, job.peers, job.peer_count)) return false;
    if (job.gates == nullptr) return true;
    for (u32 block = 1 + lane_id(); block < gridDim.x; block += kWarp)
      detail::store_release_gpu(job.gates + block, 1);
    return true;
  }
  if (job.gates == nullptr) return true;
  // Block 0 has the deadline, and knows whom to blame.
  u32* gate = job.gates + blockIdx.x;
  bool open = false;
  while (lane_id() == 0 && !(open = detail::load_acquire(gate) != 0) && !failed(job.comm)) __nanosleep(20);
  if (open) *gate = 0;
  return __any_sync(kAllLanes, open);
}

template <class Element>
__device__ inline void execute(const Job& job) {
  extern __shared__ uint4 shared[];
  __shared__ Board board;
  Desk* const desks = reinterpret_cast<Desk*>(shared);
  if (threadIdx.x < job.groups * kStages) {
    Stage& stage = desks[threadIdx.x / kStages].stages[threadIdx.x % kStages];
    stage.cleared.init(1);
    stage.worked.init(max(job.crews[threadIdx.x / kStages].workers, 1));
    stage.retired.init(1);
  }
  if (threadIdx.x == 0) board = {};
  __syncthreads();

  const u32 warp = threadIdx.x / kWarp;
  u32 group = 0;
  while (group + 1 < job.groups && warp >= job.crews[group + 1].first_warp) ++group;
  const Crew& crew = job.crews[group];
  const Stages stages(desks[group].stages);
  const u32 index = warp - crew.first_warp;
  if (index < crew.workers) {
    work<Element>(job, stages, Worker(index, crew.workers), shared + crew.staging / sizeof(uint4));
  } else if (index == crew.workers) {
    Waiter(job, board, desks[group], group).run();
  } else {
    // The last group's poster has the least to do at first, if that group receives.
    if (group + 1 == job.groups) Board::set(agree_on(job) ? board.agreed : board.failed, 1);
    post(job, board, stages, group);
  }
}

#define EXECUTOR(name, Element)                                                                     \
  extern "C" __global__ __launch_bounds__(kMaxThreads,                                              \
                                          1) void execute_##name(const __grid_constant__ Job job) { \
    execute<Element>(job);                                                                          \
  }

EXECUTOR(bytes, Bytes)
IBCHAN_EACH_ELEMENT(EXECUTOR)

// Mirrors tableArgs in Go.
struct Table {
  u64* to;
  u64 count;
  u64 words[256];
};

// Writes a call's table in stream order, so that the next call cannot overwrite it early, and a graph keeps
// it.
extern "C" __global__ void store_table(const __grid_constant__ Table table) {
  if (threadIdx.x < table.count) table.to[threadIdx.x] = table.words[threadIdx.x];
}

}  // namespace ibchan::kernels
