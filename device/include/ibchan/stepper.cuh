// Steps that each receive from some peers and send to others, with waiting and signalling off the data path.
#pragma once

#include <ibchan/barrier.cuh>
#include <ibchan/group.cuh>
#include <ibchan/length.cuh>

namespace ibchan {

// An end of the channel on which a step takes one slot.
struct StepEnd {
  int peer;  // Or -1 for none.
  bool receives;
  u32 bytes;  // To send; at most comm.slot_bytes.
};

// A Stepper does what a sequence of channel.Step does in Go. Unlike a Pipeline, it serves any number of
// ranks, and each step has peers of its own: up to 32 different ends, in either direction.
//
// It lives in shared memory. One group at a time uses it, and meanwhile holds all ends that the steps name.
// The group needs more warps than kControlWarps. One warp waits for slots, some steps ahead, one passes them
// on, and one checks the call. The others are workers, which never wait for each other. So if a step reads
// what an earlier one wrote outside the slots, the same thread must do both.
//
// A Task tells the workers what to do in a step. It has no constructor.
template <class Task>
class Stepper {
 public:
  static constexpr int kControlWarps = 3;

  // Every thread of the group calls run.
  //
  // All lanes of one warp call next(task, end) until it returns false. Each time they describe one more step:
  // they fill in the task together, and each may name an end.
  //
  // Each worker warp calls work(task, slots) for every step in turn, and fills or reads its share of the
  // slots, which are by lane. Its number is group.warp().
  //
  // One warp calls check(): the place for agree. Until that returns true, no step that receives is passed on.
  // If it returns false, it must have failed the communicator.
  template <class Next, class Work, class Check>
  __device__ bool run(const Comm& comm, Group group, int channel, Next next, Work work, Check check) {
    const int workers = group.warps() - kControlWarps;
    if (workers < 1) {
      detail::fail(comm, IBCHAN_FAULT_RANGE, {-1, channel});
      return false;
    }
    if (group.rank() < kStages) stages_[group.rank()].init(workers);
    if (group.leader()) checked_.init(1);
    group.sync();  // The barriers' initialisation before their use.

    bool ok = true;
    if (group.warp() < workers) {
      do_work(work);
    } else if (group.warp() == workers) {
      ok = wait_for_slots(comm, channel, next);
    } else if (group.warp() == workers + 1) {
      post_slots(comm, channel);
    } else {
      ok = check();
      if (lane_id() == 0) passed_ = ok;
      checked_.arrive();
    }

    // All use of the barriers before their end, and the saved state before the next call.
    ok = group.all(ok);
    if (group.rank() < kStages) stages_[group.rank()].destroy();
    if (group.leader()) checked_.destroy();
    return ok;
  }

 private:
  static constexpr u32 kStages = 4;

  struct Stage : detail::StageBarriers {
    bool last;  // There is no step, because all are done or one has failed.
    Task task;
    StepEnd ends[kWarp];
    char* slots[kWarp];
    detail::Mark marks[kWarp];
  };

  // Waits for a slot, and saves the end's state at once, since another lane may have it in the next step.
  template <class Cursor>
  __device__ static bool take(const Comm& comm, StepEnd end, int channel, Stage& stage) {
    Cursor cursor(comm);
    cursor.open(end.peer, channel);
    stage.slots[lane_id()] = cursor.slot();
    stage.marks[lane_id()] = cursor.mark();
    if (!cursor.wait()) return false;
    if constexpr (Cursor::kSends) cursor.count_length(end.bytes, false);
    cursor.advance();
    cursor.save_slots();
    return true;
  }

  template <class Next>
  __device__ bool wait_for_slots(const Comm& comm, int channel, Next next) {
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      Stage& stage = stages_[n % kStages];
      stage.retired.wait(n / kStages - 1);  // A new barrier counts as past the phase before its first.
      StepEnd end = {-1};
      const bool more = next(stage.task, end);
      stage.ends[lane_id()] = end;
      bool ok = true;
      if (more && end.peer >= 0) {
        if (end.receives) {
          ok = take<detail::RecvCursor>(comm, end, channel, stage);
        } else if (end.bytes <= comm.slot_bytes) {
          ok = take<detail::LengthSendCursor>(comm, end, channel, stage);
        } else {
          detail::fail(comm, IBCHAN_FAULT_RANGE, {end.peer, channel});
          ok = false;
        }
      }
      ok = __all_sync(kAllLanes, ok);
      if (lane_id() == 0) stage.last = !more || !ok;
      stage.cleared.arrive();  // This also puts each lane's save before the others' next open.
      if (!more || !ok) return ok;
    }
  }

  // The cursor's own counts are whatever the waiter had saved when it was opened, so the mark replaces them.
  template <class Cursor>
  __device__ static void publish(Cursor& cursor, detail::Mark mark, u32 bytes) {
    cursor.rewind(cursor.mapped() ? detail::Mark{mark.second - 1, 0} : mark);
    if constexpr (Cursor::kSends) cursor.send_length(bytes, false);
    cursor.publish(bytes);
  }

  __device__ void post_slots(const Comm& comm, int channel) {
    bool checked = false, passed = true;
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      Stage& stage = stages_[n % kStages];
      stage.cleared.wait(n / kStages);
      if (stage.last) return;
      const StepEnd end = stage.ends[lane_id()];
      const detail::Mark mark = stage.marks[lane_id()];
      const bool receives = end.peer >= 0 && end.receives, sends = end.peer >= 0 && !end.receives;
      detail::LengthSendCursor to(comm);
      detail::RecvCursor from(comm);
      if (sends) to.open(end.peer, channel);
      if (receives) from.open(end.peer, channel);
      if (!checked && __any_sync(kAllLanes, receives)) {
        checked_.wait(0);
        checked = true, passed = passed_;
      }
      stage.worked.wait(n / kStages);
      stage.retired.arrive();
      if (passed && sends) publish(to, mark, end.bytes);
      if (passed && receives) publish(from, mark, 0);
      __syncwarp();  // An end's posts stay in order, though another lane makes the next.
    }
  }

  template <class Work>
  __device__ void do_work(Work work) {
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      Stage& stage = stages_[n % kStages];
      stage.cleared.wait(n / kStages);
      if (stage.last) return;
      work(static_cast<const Task&>(stage.task), stage.slots);
      stage.worked.arrive();
    }
  }

  Stage stages_[kStages];
  detail::Barrier checked_;
  bool passed_;
};

}  // namespace ibchan
