// Events for the communicator's profiler. Without one, each call of a Meter is a branch not taken.
#pragma once

#include <ibchan/await.cuh>

namespace ibchan {
namespace detail {

// Counts the launches that share a word. One thread of each block calls it, and all get the same answer: the
// sum reaches the next multiple only with the launch's last block, in whatever order they come.
__device__ inline u64 number_launch(u64* tickets) {
  const u64 share = blockIdx.x == 0 ? IBCHAN_LAUNCH_TICKETS - (gridDim.x - 1) : 1;
  return atomicAdd(tickets, share) / IBCHAN_LAUNCH_TICKETS;
}

}  // namespace detail

// A Meter lives in shared memory, and times its block. A launch in which all blocks use one is a call to the
// profiler. Block b stands for an equal share of the call's channels, from the b'th on. A launch
// that uses one has no more blocks than the communicator has channels.
class Meter {
 public:
  enum Phase { kCopying, kReducing };

  // Every thread of the block calls start, after enter. The keeper is a thread whose warp can best spare a
  // microsecond: by default, not one of the first or last, which tend to have the most to do at first.
  __device__ void start(const Comm& comm, u32 keeper = blockDim.x / 4) {
    reset(comm, keeper);
    start_clock(comm);
    take_number(comm);
  }

  // A whole warp calls work, and the time counts towards the phase. All other time counts as waiting.
  template <class Work>
  __device__ void time(const Comm& comm, Phase phase, Work work) {
    if (comm.trace != 0) add(phase, -ticks());
    work();
    if (comm.trace != 0) add(phase, ticks());
  }

  // Every thread of the block calls end, last of all. channels is how many the call uses, workers how
  // many of the block's warps call time, and ok whether this thread's work succeeded.
  __device__ void end(const Comm& comm, const Fingerprint& call, u32 channels, u32 workers, bool ok) {
    record_call(comm, call, channels);
    stop(comm, workers, ok);
  }

  // The rest are the parts of start and end, for a kernel so short that it must keep them out of its workers'
  // way. Every thread calls reset, which may come before enter, and stop. Between them, the keeper calls
  // start_clock, take_number and record_call. It waits for global memory in take_number.

  __device__ void reset(const Comm& comm, u32 keeper) {
    if (comm.trace == 0) return;
    if (threadIdx.x == keeper) keeper_ = keeper, spent_[kCopying] = spent_[kReducing] = 0;
    __syncthreads();  // The keeper's stores before any thread reads keeper_ or adds to spent_.
  }

  __device__ void start_clock(const Comm& comm) {
    if (comm.trace != 0 && keeps_time()) start_ = detail::nanoseconds(), first_tick_ = ticks();
  }

  __device__ void take_number(const Comm& comm) {
    if (comm.trace == 0 || !keeps_time()) return;
    ibchan_trace_head* head = detail::at<ibchan_trace_head>(comm.trace);
    const u64 slots = head->slots, number = detail::number_launch(&head->tickets);
    const u64 slot_bytes = sizeof(ibchan_call_record) + comm.channels * sizeof(ibchan_block_record);
    stamp_ = number + 1;
    slot_ = comm.trace + sizeof *head + (number & (slots - 1)) * slot_bytes;
  }

  __device__ void record_call(const Comm& comm, const Fingerprint& call, u32 channels) const {
    if (comm.trace == 0 || blockIdx.x != 0 || !keeps_time()) return;
    *detail::at<ibchan_call_record>(slot_) = {call, static_cast<unsigned short>(gridDim.x),
                                              static_cast<unsigned short>(channels), stamp_};
  }

  __device__ void stop(const Comm& comm, u32 workers, bool ok) const {
    if (comm.trace == 0) return;
    ok = __syncthreads_and(ok);  // Every warp's additions before the keeper reads spent_.
    if (!keeps_time() || blockIdx.x >= comm.channels) return;
    detail::at<ibchan_block_record>(slot_ + sizeof(ibchan_call_record))[blockIdx.x] = {start_,
                                                                                       detail::nanoseconds(),
                                                                                       ticks() - first_tick_,
                                                                                       spent_[kCopying],
                                                                                       spent_[kReducing],
                                                                                       workers,
                                                                                       !ok,
                                                                                       stamp_};
  }

  // Laps sum a warp's times in its registers, up to about two seconds. They read the clock even without a
  // profiler, since that is quicker than testing for one.
  class Laps {
   public:
    template <class Work>
    __device__ void time(Phase phase, Work work) {
      cycles_[phase] -= clock64();
      work();
      cycles_[phase] += clock64();
    }

    // The whole warp calls this once, before stop.
    __device__ void add_to(const Comm& comm, Meter& meter) const {
      const u32 cycles = lane_id() == kCopying ? cycles_[kCopying] : cycles_[kReducing];
      if (comm.trace != 0) meter.add_by_lane((cycles + (1 << kTickShift) - 1) >> kTickShift);
    }

   private:
    u32 cycles_[2] = {};
  };

 private:
  // Ticks are so coarse that 32 bits hold ten seconds of 16 warps' work.
  static constexpr u32 kTickShift = 6;

  __device__ static u64 ticks() { return clock64() >> kTickShift; }

  __device__ bool keeps_time() const { return threadIdx.x == keeper_; }

  // Lane p adds to phase p. For an address that all lanes share, the compiler would first sum over the warp.
  __device__ void add_by_lane(u32 n) {
    if (lane_id() <= kReducing) atomicAdd(&spent_[lane_id()], n);
  }

  __device__ void add(Phase phase, u32 n) { add_by_lane(lane_id() == phase ? n : 0); }

  u64 start_, first_tick_, slot_;
  u32 spent_[2], stamp_, keeper_;
};

}  // namespace ibchan
