// The GPU executor of plans. A block runs one copy of a rank's plan, and each of the plan's groups has warps
// of its own: a waiter, a poster, and workers that only move data.
#include "waiter.cuh"
#include "worker.cuh"

namespace ibchan::kernels {

constexpr int kMaxThreads = kExecutorWarps * kWarp;

// Posts descriptor `number` for a get, or for the step that exposes gets. That one's descriptor is empty, and
// its completion tells the waiter that the gets can be read. Few plans come here.
__device__ __noinline__ void post_get(const Job& job, const Lane& lane, int channel, u64 offset, u64 number,
                                      u32 bytes) {
  detail::SendCursor cursor(job.comm);
  cursor.open(lane.to.peer, channel);
  cursor.rewind({0, number});
  const bool exposes = lane.to.usage.use == Use::kExposeGets;
  if (exposes && !cursor.expose_gets()) return;
  if (exposes || bytes == 0) return cursor.put({}, 0, {}, 0, 0, false);
  const Buffer& source = lane.nic_source.place == Place::kPeerInput ? job.input : job.output;
  cursor.get(job.output.window, job.output.offset + chunk_start(job.tiling, lane.nic_target) + offset,
             source.window, source.offset + chunk_start(job.tiling, lane.nic_source.chunk) + offset, bytes);
  cursor.count(bytes);
}

// Has the NIC carry out a lane's pending posts. It is out of line, so that the loops for mapped peers stay
// small.
__device__ __noinline__ void post_pending(const Job& job, u32 first_lane, int channel, u64 offset,
                                          PendingPost credit, PendingPost delivery) {
  const Lane& lane = job.lanes[first_lane + lane_id()];
  if (credit.kind == PendingPost::kPost) {
    detail::RecvCursor cursor(job.comm);
    cursor.open(lane.from.peer, channel);
    cursor.rewind(credit.mark);
    cursor.publish(0);
  }
  if (delivery.kind != PendingPost::kPost) return;
  if (lane.to.usage.use >= Use::kGet)
    return post_get(job, lane, channel, offset, delivery.mark.second, delivery.bytes);
  detail::SendCursor cursor(job.comm);
  cursor.open(lane.to.peer, channel);
  cursor.rewind(delivery.mark);
  const Buffer& source = lane.nic_source.place == Place::kInput ? job.input : job.output;
  const u64 from = source.offset + chunk_start(job.tiling, lane.nic_source.chunk) + offset;
  if (lane.to.usage.use == Use::kSlot) {
    cursor.publish(delivery.bytes);
  } else if (lane.to.usage.use == Use::kPost) {
    cursor.publish_from(source.window, from, delivery.bytes);
  } else {
    const u64 to = job.output.offset + chunk_start(job.tiling, lane.nic_target) + offset;
    cursor.put(job.output.window, to, source.window, from,
               lane.to.usage.use == Use::kPut ? delivery.bytes : 0, lane.to.usage.signal);
  }
}

// Raises the counters of a lane's mapped peers.
__device__ inline void store_pending(PendingPost credit, PendingPost delivery) {
  const bool credits = credit.kind == PendingPost::kStore, delivers = delivery.kind == PendingPost::kStore;
  // The workers' reads and writes before both counters. Two releases would wait for the system twice.
  if (credits || delivers) detail::fence();
  if (credits) detail::store_relaxed(detail::at<u64>(credit.mark.first), credit.mark.second);
  if (delivers) detail::store_relaxed(detail::at<u64>(delivery.mark.first), delivery.mark.second);
}

__device__ inline void post(const Job& job, ProgressFlags& flags, Stages stages, u32 group) {
  const WarpGroup warp_group = job.warp_groups[group];
  Agreed agreed = kWithNone;
  bool ok = true;
  for (bool last = false; !last;) {
    Stage& stage = stages.stage();
    stage.cleared.wait(stages.phase());
    if (!stage.heading.ok) return;
    last = stage.heading.last;
    const PendingPost credit = stage.from[lane_id()], delivery = stage.to[lane_id()];
    const u32 first_lane = stage.first_lane, channel = stage.channel;
    const u64 offset = stage.offset;
    // Nothing that came from a rank which disagrees is passed on. The stages still turn, so that all can
    // leave.
    if (stage.heading.needs > agreed) {
      agreed = stage.heading.needs;
      ok = __all_sync(kAllLanes, flags.await(flags.agreed, agreed));
    }
    if (warp_group.workers != 0) stage.worked.wait(stages.phase());
    stage.retired.arrive();
    const u32 done = stages.advance();
    if (!ok) continue;
    if (warp_group.watched && lane_id() == 0) ProgressFlags::set(flags.progress[group], done);
    store_pending(credit, delivery);
    if (credit.kind == PendingPost::kPost || delivery.kind == PendingPost::kPost) {
      post_pending(job, first_lane, channel, offset, credit, delivery);
    }
    __syncwarp();  // This lane's post before another's to the same queue.
  }
}

// Tells the host of a call that may end without having heard from all ranks. The entry's checksum stands in
// for a fence.
__device__ inline void log_call(const Job& job, const ibchan_log_entry& entry) {
  ibchan_call_log& log = detail::at<ibchan_status>(job.comm.status)->log;
  const u32 sequence = entry.call.sequence;
  u64 words[sizeof entry / sizeof(u64)];
  memcpy(words, &entry, sizeof words);
  u64* to = reinterpret_cast<u64*>(log.entries + sequence % IBCHAN_LOGGED_CALLS);
#pragma unroll
  for (u32 i = 0; i < sizeof entry / sizeof(u64); i += 2)
    detail::store_relaxed(to + i, words[i], words[i + 1]);
  detail::store_relaxed(&log.latest, sequence);
  if (job.one_way) detail::store_relaxed(&log.one_way, sequence);
}

// Mapped peers come first, so that what they send can go on to a NIC before another host has been heard from.
__device__ inline bool compare(const Job& job, ProgressFlags& flags) {
  const detail::Comparison<> comparison(job.comm, job.call);
  if (!comparison.announce(job.peer_ends[0], [&](u32 i) { return job.peers[i]; })) return false;
  const ibchan_log_entry entry = comparison.begin();
  if (job.logs && lane_id() == 0) log_call(job, entry);
#pragma unroll 1
  for (u32 list = kWithMapped; list <= kWithAll; ++list) {
    const u32 first = job.peer_ends[list - 1];
    if (!comparison.verify(job.peer_ends[list] - first, [&](u32 i) { return job.peers[first + i]; }))
      return false;
    if (list == kWithMapped) ProgressFlags::set(flags.agreed, kWithMapped);
  }
  return true;
}

// Block 0 compares the call with the peers'. If the plan reaches into their buffers, the other blocks wait
// for that, which also tells them that those buffers are ready.
__device__ inline bool agree_on(const Job& job, ProgressFlags& flags) {
  if (job.offers != nullptr) return true;  // The offers came with the comparison.
  if (blockIdx.x == 0) {
    if (job.gates != nullptr) detail::fence();  // Earlier writes to the buffers before the fingerprint.
    if (!compare(job, flags)) return false;
    if (job.gates == nullptr) return true;
    // The peers' writes, which lanes acquired with their fingerprints, before all blocks' accesses.
    __syncwarp();
    for (u32 block = 1 + lane_id(); block < gridDim.x; block += kWarp)
      detail::store_release_gpu(job.gates + block, 1);
    return true;
  }
  if (job.gates == nullptr) return true;
  // Block 0 has the deadline, and knows whom to blame. The acquire pairs with its release above.
  u32* gate = job.gates + blockIdx.x;
  bool open = false;
  while (lane_id() == 0 && !(open = detail::load_acquire(gate) != 0) && !failed(job.comm)) __nanosleep(20);
  if (open) *gate = 0;
  __syncwarp();  // Lane 0's acquire before the other lanes' accesses.
  return __any_sync(kAllLanes, open);
}

// This waiter has more state than registers. Out of line, its spills stay its own.
__device__ __noinline__ void wait_for_any(const Job& job, ProgressFlags& flags, GroupMemory& memory,
                                          u32 group) {
  __builtin_assume(__isShared(&flags));
  __builtin_assume(__isShared(&memory));
  Waiter<Direction::kAny>(job, flags, memory, group).run();
}

// Returns the first of the block's channels. All its threads call this.
__device__ inline u32 first_channel_of(const Job& job) {
  if (!job.rotates) return blockIdx.x * job.channels;
  __shared__ u32 first;
  if (threadIdx.x == 0) {
    const u32 replicas = job.comm.channels / job.channels;
    const u64 launch = detail::number_launch(&detail::at<ibchan_state>(job.comm.state)->rotations);
    first = (launch % replicas * gridDim.x + blockIdx.x) % replicas * job.channels;
  }
  __syncthreads();  // The store before all threads' loads.
  return first;
}

template <class Element>
__device__ inline void execute(const Job& job) {
  extern __shared__ __align__(kCacheLine) uint4 shared[];
  __shared__ ProgressFlags flags;
  __shared__ Meter meter;
  // The program is read while the kernel before still runs, unless that one sets the channels or the offsets.
  const bool depends = job.rotates || job.tiling.offsets != nullptr;
  if (depends) enter(job.comm);
  GroupMemory* const memories = reinterpret_cast<GroupMemory*>(shared);
  const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const u32 first_channel = first_channel_of(job);
  // All of this waits for caches, so different warps do it at once. Each line of the argument is a miss.
  __shared__ volatile u32 touched;
  if (warp < job.groups) {
    fetch(job, job.warp_groups[warp], memories[warp].cache, job.warp_groups[warp].opening, first_channel);
  } else if (warp + 1 < warps) {
    touched = reinterpret_cast<const u32*>(&job)[warp * 16 % (sizeof job / sizeof(u32))];
  } else if (lane_id() < job.groups * kStages) {
    const u32 group = lane_id() / kStages;
    memories[group].stages[lane_id() % kStages].init(max(job.warp_groups[group].workers, 1));
    if (lane_id() == 0) flags = {{}, kWithNone, 0, first_channel};
  }
  if (!depends) enter(job.comm);
  if (all_offered(job.offers)) return;
  if (job.roomy && job.brief) admit_next();
  meter.start(job.comm);
  if (job.fanout_channel >= 0 && warp + 1 == warps) await_fanout_ring(job);
  u32 group = 0;
#pragma unroll
  for (u32 g = 1; g < kMaxGroups; ++g) group += g < job.groups && warp >= job.warp_groups[g].first_warp;
  __syncthreads();  // The caches, the barriers, the flags and the fanout ring before any warp uses them.

  const WarpGroup& warp_group = job.warp_groups[group];
  Stage* const stages = memories[group].stages;
  const u32 index = warp - warp_group.first_warp;
  if (index < warp_group.workers) {
    work<Element>(job, meter, stages, Worker(index, warp_group.workers),
                  shared + warp_group.staging / sizeof(uint4));
  } else if (index == warp_group.workers && warp_group.direction == Direction::kMappedSends) {
    Waiter<Direction::kMappedSends>(job, flags, memories[group], group).run();
  } else if (index == warp_group.workers && warp_group.direction == Direction::kMappedReceives) {
    Waiter<Direction::kMappedReceives>(job, flags, memories[group], group).run();
  } else if (index == warp_group.workers) {
    wait_for_any(job, flags, memories[group], group);
  } else {
    // The last warp is one of its own, or else the last group's poster, which has the least to do at first.
    if (warp + 1 == warps) ProgressFlags::set(agree_on(job, flags) ? flags.agreed : flags.failed, kWithAll);
    if (index == warp_group.workers + 1) {
      post(job, flags, Stages(stages), group);
      if (job.gates != nullptr && lane_id() == 0) detail::heed_host(job.comm, gridDim.x * job.groups);
    }
  }
  const WarpGroup& last = job.warp_groups[job.groups - 1];
  const u32 workers = last.first_warp + last.workers - kControlWarps * (job.groups - 1);
  // A warp that fails the block sees so itself.
  meter.end(job.comm, job.call, gridDim.x * job.channels, workers, job.comm.trace == 0 || flags.ok());
}

#define EXECUTOR(name, Element) \
  IBCHAN_KERNEL(execute_##name, kMaxThreads, Job) { execute<Element>(args); }

EXECUTOR(bytes, Bytes)
IBCHAN_EACH_ELEMENT(EXECUTOR)

// Writes a call's table in stream order, so that the next call cannot overwrite it early, and a graph keeps
// it.
extern "C" __global__ void store_table(const __grid_constant__ TableArgs table) {
  if (threadIdx.x < table.count) table.to[threadIdx.x] = table.words[threadIdx.x];
}

// A launch of this orders its stream among the communicator's kernels.
extern "C" __global__ void empty(char) {}

}  // namespace ibchan::kernels
