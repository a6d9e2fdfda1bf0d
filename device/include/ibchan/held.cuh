// What Sender and Receiver share: a cursor that a thread group follows in step.
#pragma once

#include <ibchan/cursor.cuh>
#include <ibchan/group.cuh>

namespace ibchan::detail {

// An endpoint that a group holds. All threads follow it; the leader waits and publishes.
template <class C>
class Held {
 protected:
  __device__ Held(const Comm& comm, Group group, int peer, int channel)
      : comm_(comm), group_(group), place_{peer, channel}, cursor_(comm) {
    cursor_.open(peer, channel);
  }
  Held(const Held&) = delete;

  __device__ ~Held() {
    group_.sync();  // Every thread has read the state before the leader rewrites it,
    if (group_.leader()) cursor_.save();
    group_.sync();  // and the leader has done so before any opens it again.
  }

  __device__ char* acquire() {
    return lead([&] { return cursor_.wait(); }) ? cursor_.slot() : nullptr;
  }

  __device__ void release(u32 bytes) {
    group_.sync();  // The group's accesses to the slot before the leader's release.
    if (group_.leader()) cursor_.publish(bytes);
    cursor_.advance();
  }

  // The leader waits. The barrier puts what it acquired before the group's later accesses, and the group's
  // earlier ones before what the leader publishes next.
  template <class Wait>
  __device__ bool lead(Wait wait) {
    return group_.all(!group_.leader() || wait());
  }

  // Calls move(slot, offset, bytes) on each slot of a message.
  template <class Move>
  __device__ bool each_slot(u64 total, Move move) {
    for (u64 offset = 0; offset < total; offset += comm_.slot_bytes) {
      const u32 bytes = min(total - offset, u64{comm_.slot_bytes});
      char* slot = acquire();
      if (slot == nullptr || !move(slot, offset, bytes)) return false;
      release(bytes);
    }
    return true;
  }

  const Comm& comm_;
  const Group group_;
  const Place place_;
  C cursor_;
};

}  // namespace ibchan::detail
