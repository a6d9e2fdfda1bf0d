// One direction of one channel to all peers at once, with waiting and signalling off the data path.
#pragma once

#include <ibchan/barrier.cuh>
#include <ibchan/copy.cuh>
#include <ibchan/length.cuh>

namespace ibchan {

// A channel's share of a message: the tiles that start at first, first + stride, ... below total. All
// threads of the group, and all ranks, give the same.
struct Tiles {
  u64 first;
  u64 stride;
  u64 total;
  u32 bytes;  // Of a whole tile; at most comm.slot_bytes.

  __device__ u32 bytes_at(u64 offset) const { return min(total - offset, u64{bytes}); }
};

// One tile, and the slot that carries it to or from each peer. The slots are the workers' to fill, or to
// read but not write, until they return from the step.
struct Step {
  char* const* slots;  // By rank; null for this rank.
  u64 offset;
  u32 bytes;
};

// A warp that does a Pipeline's work: number index of count. All its lanes make each call.
class Worker {
 public:
  __device__ Worker(u32 index, u32 count) : index_(index), count_(count), next_(index) {}

  __device__ u32 index() const { return index_; }
  __device__ u32 count() const { return count_; }

  // Deals out n units of work, and calls f(unit) on this warp's: first(), and every count()th after it.
  // Dealing goes on where it last stopped, so that short steps do not all fall to the same warps.
  template <class F>
  __device__ void each(u32 n, F f) {
#pragma unroll 1
    for (; next_ < n; next_ += count_) f(next_);
    next_ -= n;
  }

  __device__ u32 first() const { return next_; }

 private:
  u32 index_, count_, next_;
};

// A Pipeline lives in shared memory, and serves communicators of up to 32 ranks. One group at a time
// uses it, and meanwhile holds that direction of the channel to every peer. The group needs more warps than
// kControlWarps.
//
// Of its group's warps, one waits for slots and one passes them on, a lane to a peer. The others only move
// data, and never wait for each other, so neither polling nor a system fence leaves the memory pipes empty.
class Pipeline {
 public:
  static constexpr int kControlWarps = 2;

  // Every thread of the group calls send or recv. Each worker warp then calls work(worker, step) for every
  // tile in turn, and fills or reads its share of the slots.
  template <class Work>
  __device__ bool send(const Comm& comm, Group group, int channel, Tiles tiles, Work work) {
    return run<detail::LengthSendCursor>(comm, group, channel, tiles, work, [] { return true; });
  }

  template <class Work>
  __device__ bool recv(const Comm& comm, Group group, int channel, Tiles tiles, Work work) {
    return recv(comm, group, channel, tiles, work, [] { return true; });
  }

  // One warp, which is idle until the first tile is done, calls check() meanwhile: the place for agree. If
  // check fails the communicator and returns false, no slot is passed on.
  template <class Work, class Check>
  __device__ bool recv(const Comm& comm, Group group, int channel, Tiles tiles, Work work, Check check) {
    return run<detail::RecvCursor>(comm, group, channel, tiles, work, check);
  }

 private:
  static constexpr u32 kStages = 4;

  struct Stage : detail::StageBarriers {
    bool ok;
    char* slots[kWarp];
  };

  // Calls visit(stage, phase, step) for each tile, until it returns false.
  template <class Visit>
  __device__ bool each_step(Tiles tiles, Visit visit) {
    u32 n = 0;
#pragma unroll 1
    for (u64 offset = tiles.first; offset < tiles.total; offset += tiles.stride, ++n) {
      Stage& stage = stages_[n % kStages];
      if (!visit(stage, n / kStages, Step{stage.slots, offset, tiles.bytes_at(offset)})) return false;
    }
    return true;
  }

  __device__ static bool serves_peer(const Comm& comm) {
    return lane_id() < comm.size && lane_id() != comm.rank;
  }

  template <class Cursor>
  __device__ static Cursor open(const Comm& comm, Group group, int channel) {
    Cursor cursor(comm);
    if (serves_peer(comm)) cursor.open(lane_id(), channel);
    group.sync();  // Barriers exist, and the poster has read the state that the waiter will rewrite.
    return cursor;
  }

  template <class Cursor>
  __device__ bool wait_for_slots(Cursor& cursor, bool active, Tiles tiles) {
    const bool ok = each_step(tiles, [&](Stage& stage, u32 phase, Step step) {
      stage.retired.wait(phase - 1);  // A new barrier counts as past the phase before its first.
      stage.slots[lane_id()] = active ? cursor.slot() : nullptr;
      const bool ok = __all_sync(kAllLanes, !active || cursor.wait());
      if (lane_id() == 0) stage.ok = ok;
      stage.cleared.arrive();
      if constexpr (Cursor::kSends) cursor.count_length(step.bytes, false);
      cursor.advance();
      return ok;
    });
    cursor.save_slots();
    return ok;
  }

  template <class Cursor>
  __device__ bool post_slots(Cursor& cursor, bool active, Tiles tiles) {
    return each_step(tiles, [&](Stage& stage, u32 phase, Step step) {
      stage.worked.wait(phase);
      if (!stage.ok) return false;
      stage.retired.arrive();
      if constexpr (Cursor::kSends) {
        if (active) cursor.send_length(step.bytes, false);
      }
      if (active) cursor.publish(step.bytes);
      cursor.advance();
      return true;
    });
  }

  template <class Work>
  __device__ bool do_work(Worker worker, Tiles tiles, Work work) {
    return each_step(tiles, [&](Stage& stage, u32 phase, Step step) {
      stage.cleared.wait(phase);
      const bool ok = stage.ok;
      if (ok) work(worker, step);
      stage.worked.arrive();
      return ok;
    });
  }

  template <class Cursor, class Work, class Check>
  __device__ bool run(const Comm& comm, Group group, int channel, Tiles tiles, Work work, Check check) {
    const int workers = group.warps() - kControlWarps;
    if (workers < 1 || comm.size > kWarp || tiles.bytes > comm.slot_bytes || tiles.stride == 0) {
      detail::fail(comm, IBCHAN_FAULT_RANGE, {-1, channel});
      return false;
    }
    if (group.rank() < kStages) stages_[group.rank()].init(workers);

    bool ok;
    if (group.warp() < workers) {
      group.sync();  // The barriers' initialisation before their use. It meets the one in open.
      ok = do_work(Worker(group.warp(), workers), tiles, work);
    } else if (group.warp() == workers) {
      Cursor cursor = open<Cursor>(comm, group, channel);
      ok = wait_for_slots(cursor, serves_peer(comm), tiles);
    } else {
      // A cursor that both warps opened together would be spilled during check, and loaded at every step.
      Cursor cursor = open<Cursor>(comm, group, channel);
      const bool passed = check();
      ok = post_slots(cursor, serves_peer(comm) && passed, tiles) && passed;
    }

    // All use of the barriers before their end, and the saved state before the next call.
    ok = group.all(ok);
    if (group.rank() < kStages) stages_[group.rank()].destroy();
    return ok;
  }

  Stage stages_[kStages];
};

}  // namespace ibchan
