// Kernels that drive channels as a user's would, for the tests of the device API.
#include <ibchan/ibchan.cuh>

using ibchan::Group;
using ibchan::Receiver;
using ibchan::Sender;
using ibchan::u32;
using ibchan::u64;

// Mirrors args in Go.
struct Args {
  ibchan::Comm comm;
  ibchan::Window window;
  char* dst;
  const char* src;
  u64 bytes;
  u64 rounds;
  u64 offset;
};

#define KERNEL(name) extern "C" __global__ void name(const __grid_constant__ Args args)

__device__ int next(const Args& args) { return (args.comm.rank + 1) % args.comm.size; }
__device__ int previous(const Args& args) { return (args.comm.rank + args.comm.size - 1) % args.comm.size; }

// Each block sends its own message to the next rank while it receives one from the previous.
KERNEL(shift) {
  const u64 mine = blockIdx.x * args.bytes;
  if (threadIdx.x < 64) {
    Sender(args.comm, Group(0, 64, 1), next(args), blockIdx.x).send(args.src + mine, args.bytes);
  } else {
    Receiver(args.comm, Group(64, blockDim.x - 64, 2), previous(args), blockIdx.x)
        .recv(args.dst + mine, args.bytes);
  }
}

// Two messages go from the first rank to the last. The ranks between pass on the first as it is, and add
// their own bytes to the second.
KERNEL(chain) {
  const Group group = Group::block();
  Sender to(args.comm, group, next(args), 0);
  Receiver from(args.comm, group, previous(args), 0);
  if (args.comm.rank == 0) {
    if (to.send(args.src, args.bytes)) to.send(args.src, args.bytes);
  } else if (next(args) == 0) {
    if (from.recv(args.dst, args.bytes)) from.recv(args.dst + args.bytes, args.bytes);
  } else if (from.forward(to, args.bytes)) {
    from.forward(to, args.bytes, [&](char* out, const char* in, u64 offset, u32 bytes) {
      for (u32 i = group.rank(); i < bytes; i += group.size()) out[i] = in[i] + args.src[offset + i];
    });
  }
}

// Rank 0 fills slots in place, and rank 1 receives them as one message. Then rank 0 sends a message, and rank
// 1 reads it in place.
KERNEL(in_place) {
  const Group group = Group::block();
  Sender to(args.comm, group, next(args), 0);
  Receiver from(args.comm, group, next(args), 0);
  const bool sends = args.comm.rank == 0;
  if (!sends && !from.recv(args.dst, args.bytes)) return;
  for (u64 offset = 0; offset < args.bytes; offset += args.comm.slot_bytes) {
    const u32 n = min(args.bytes - offset, u64{args.comm.slot_bytes});
    char* dst = sends ? to.acquire() : args.dst + args.bytes + offset;
    const char* src = sends ? args.src + offset : from.acquire();
    if (dst == nullptr || src == nullptr) return;
    ibchan::copy(group, dst, src, n);
    sends ? to.release(n) : from.release();
  }
  if (sends) to.send(args.src, args.bytes);
}

// Rank 0 sends `rounds` messages by fill(tiles), and rank 1 receives each by one recv. If `offset` is set, a
// slot carries that many bytes, and is a message of its own.
template <class Fill>
__device__ void send_tiles(const Args& args, Fill fill) {
  const u32 tile = args.offset != 0 ? args.offset : args.comm.slot_bytes;
  const u64 message = args.offset != 0 ? args.offset : args.bytes;
  for (u64 round = 0; round < args.rounds; ++round) {
    if (args.comm.rank == 0) {
      if (!fill(ibchan::Tiles{0, tile, args.bytes, tile})) return;
      continue;
    }
    Receiver from(args.comm, Group::block(), 0, 0);
    for (u64 at = 0; at < args.bytes; at += message) {
      if (!from.recv(args.dst + round * args.bytes + at, min(message, args.bytes - at))) return;
    }
  }
}

__device__ void copy_by_warp(char* dst, const char* src, u32 bytes) {
  for (u32 i = ibchan::lane_id(); i < bytes; i += ibchan::kWarp) dst[i] = src[i];
}

KERNEL(by_pipeline) {
  __shared__ ibchan::Pipeline pipeline;
  send_tiles(args, [&](ibchan::Tiles tiles) {
    return pipeline.send(args.comm, Group::block(), 0, tiles, [&](ibchan::Worker& worker, ibchan::Step step) {
      worker.each(1, [&](u32) { copy_by_warp(step.slots[1], args.src + step.offset, step.bytes); });
    });
  });
}

KERNEL(by_stepper) {
  __shared__ ibchan::Stepper<u64> stepper;
  send_tiles(args, [&](ibchan::Tiles tiles) {
    u64 next_offset = 0;
    const auto next = [&](u64& offset, ibchan::StepEnd& end) {
      if (next_offset >= tiles.total) return false;
      if (ibchan::lane_id() == 0) offset = next_offset, end = {1, false, tiles.bytes_at(next_offset)};
      next_offset += tiles.stride;
      return true;
    };
    const auto work = [&](const u64& offset, char* const* slots) {
      if (Group::block().warp() == 0) copy_by_warp(slots[0], args.src + offset, tiles.bytes_at(offset));
    };
    return stepper.run(args.comm, Group::block(), 0, next, work, [] { return true; });
  });
}

// Two ranks take turns to put a block stamped with the round. dst counts the words that were right.
KERNEL(ping_pong) {
  const Group group = Group::block();
  Sender to(args.comm, group, next(args), blockIdx.x);
  Receiver from(args.comm, group, next(args), blockIdx.x);
  const u64 words = args.bytes / sizeof(u64), outbox = 2 * blockIdx.x * args.bytes,
            inbox = outbox + args.bytes;
  u64* out = reinterpret_cast<u64*>(ibchan::data(args.comm, args.window) + outbox);
  const u64* in = out + words;
  u64 right = 0;
  for (u64 round = 1; round <= args.rounds; ++round) {
    if (round % 2 == args.comm.rank) {
      if (!from.wait()) return;
      for (u64 i = group.rank(); i < words; i += group.size()) right += in[i] == (round << 32 | i);
      continue;
    }
    // The peer's answer has shown that the last put is done with the outbox.
    for (u64 i = group.rank(); i < words; i += group.size()) out[i] = round << 32 | i;
    const bool ok = round % 4 < 2
                        ? to.put_signal(args.window, inbox, args.window, outbox, args.bytes)
                        : to.put(args.window, inbox, args.window, outbox, args.bytes) && to.signal();
    if (!ok) return;
  }
  atomicAdd(reinterpret_cast<u64*>(args.dst), right);
}

// Puts the window's first rounds*bytes at an offset in the next rank's, piece by piece with no signal, and
// clears the source once a flush allows it.
KERNEL(put_flush) {
  const Group group = Group::block();
  Sender to(args.comm, group, next(args), 0);
  for (u64 i = 0; i < args.rounds; ++i) {
    if (!to.put(args.window, args.offset + i * args.bytes, args.window, i * args.bytes, args.bytes)) return;
  }
  if (!to.flush()) return;
  char* source = ibchan::data(args.comm, args.window);
  for (u64 i = group.rank(); i < args.rounds * args.bytes; i += group.size()) source[i] = 0;
}

// In each round two ranks stamp their outboxes, and get each other's in two pieces. Each spoils its own as
// soon as the peer has signalled, which that does ahead of its flush. dst counts the words that were right.
KERNEL(swap_by_gets) {
  const Group group = Group::block();
  Sender to(args.comm, group, next(args), blockIdx.x);
  Receiver from(args.comm, group, next(args), blockIdx.x);
  const ibchan::Window& w = args.window;
  const u64 words = args.bytes / sizeof(u64), outbox = 2 * blockIdx.x * args.bytes,
            inbox = outbox + args.bytes, cut = args.offset;
  u64* out = reinterpret_cast<u64*>(ibchan::data(args.comm, w) + outbox);
  const u64* in = out + words;
  const auto stamp = [&](u64 round, u64 rank, u64 i) { return round << 32 | rank << 24 | i; };
  u64 right = 0;
  for (u64 round = 1; round <= args.rounds; ++round) {
    for (u64 i = group.rank(); i < words; i += group.size()) out[i] = stamp(round, args.comm.rank, i);
    if (!to.signal() || !from.wait()) return;
    if (!to.get(w, inbox, w, outbox, cut) || !to.get(w, inbox + cut, w, outbox + cut, args.bytes - cut))
      return;
    if (!to.signal() || !from.wait()) return;
    for (u64 i = group.rank(); i < words; i += group.size()) out[i] = 0;
    if (!to.flush()) return;
    for (u64 i = group.rank(); i < words; i += group.size()) right += in[i] == stamp(round, next(args), i);
  }
  atomicAdd(reinterpret_cast<u64*>(args.dst), right);
}

// Gets `bytes` at `offset` in the next rank's part, to the start of this rank's.
KERNEL(get_from) {
  Sender to(args.comm, Group::block(), next(args), 0);
  if (to.get(args.window, 0, args.window, args.offset, args.bytes)) to.flush();
}

// Waits for a signal from the peer `offset`, and would then answer it. dst gets 1 if the wait succeeded.
KERNEL(answer) {
  const Group group = Group::block();
  *args.dst = Receiver(args.comm, group, args.offset, 0).wait();
  Sender(args.comm, group, args.offset, 0).signal();
}

// Puts the window's first bytes behind the same place at the peer `offset`.
KERNEL(put_to) {
  Sender to(args.comm, Group::block(), args.offset, 0);
  if (to.put(args.window, args.bytes, args.window, 0, args.bytes)) to.flush();
}

// dst gets the cycles spent posting, and then the cycles and the nanoseconds of the whole run.
__device__ void report_times(const Args& args, u64 posting, u64 first_cycle, u64 first_nanosecond) {
  u64* times = reinterpret_cast<u64*>(args.dst);
  times[0] = posting;
  times[1] = clock64() - first_cycle;
  times[2] = ibchan::detail::nanoseconds() - first_nanosecond;
}

// Posts `rounds` batches of `offset` signals, each behind a put of `bytes` if there are any, and flushes
// after each batch.
KERNEL(time_posts) {
  const Group group = Group::block();
  Sender to(args.comm, group, next(args), 0);
  const u64 first_nanosecond = ibchan::detail::nanoseconds(), first_cycle = clock64();
  u64 posting = 0;
  // The first batch only warms the caches.
  for (u64 round = 0; round <= args.rounds; ++round) {
    const u64 start = clock64();
    for (u64 i = 0; i < args.offset; ++i) {
      if (!(args.bytes == 0 ? to.signal() : to.put_signal(args.window, 0, args.window, 0, args.bytes)))
        return;
    }
    group.sync();  // The leader's last post before the clock.
    if (round != 0) posting += clock64() - start;
    if (!to.flush()) return;
  }
  // The others may not return first: the whole warp must reach the sender's destructor together.
  if (group.leader()) report_times(args, posting, first_cycle, first_nanosecond);
}

// The length of a put of `scatter`, up to `most`. Some calls have few puts, and some none.
__device__ u64 length_of(u64 put, u64 most) {
  const u64 call = put / ibchan::kWarp;
  return call % 7 == 6 || (call % 7 == 3 && put % 5 != 2) ? 0 : put * 11 % (most + 1);
}

// All warps but the last of block 0 share channel 0 to every peer. Each puts `rounds` batches, of places of
// `bytes`, from the window's first part to the part that the peer has for this rank, and signals for each.
// That last warp waits for all signals, and copies the peers' parts to dst. A part has `offset` bytes.
KERNEL(scatter) {
  const ibchan::Comm& comm = args.comm;
  const ibchan::Window& w = args.window;
  const u32 senders = blockDim.x / ibchan::kWarp - 1, warp = threadIdx.x / ibchan::kWarp;
  for (u32 step = 1; step < comm.size; ++step) {
    if (warp < senders) {
      ibchan::SharedSender to(comm, (comm.rank + step) % comm.size, 0);
      for (u64 round = 0; round < args.rounds; ++round) {
        const u64 put =
            ((round * gridDim.x + blockIdx.x) * senders + warp) * ibchan::kWarp + ibchan::lane_id();
        const u64 from = put * args.bytes, into = (1 + comm.rank) * args.offset + from;
        const u64 n = length_of(put, args.bytes);
        if (!(round % 2 == 0 ? to.put_signal(w, into, w, from, n)
                             : to.put(w, into, w, from, n) && to.signal()))
          return;
      }
      if (!to.flush()) return;
    } else if (blockIdx.x == 0) {
      const Group group(senders * ibchan::kWarp, ibchan::kWarp, 1);
      const u32 peer = (comm.rank + comm.size - step) % comm.size;
      if (!Receiver(comm, group, peer, 0).wait(args.rounds * gridDim.x * senders)) return;
      ibchan::copy(group, args.dst + peer * args.offset, ibchan::data(comm, w) + (1 + peer) * args.offset,
                   args.offset);
    }
  }
}

// Like time_posts, but every warp of the block posts `offset` batches a round on one shared channel. A batch
// is a put of `bytes` from each lane, and one signal.
KERNEL(time_batches) {
  ibchan::SharedSender to(args.comm, next(args), 0);
  const u64 first_nanosecond = ibchan::detail::nanoseconds(), first_cycle = clock64();
  const u64 place = ibchan::lane_id() * args.bytes;
  u64 posting = 0;
  for (u64 round = 0; round <= args.rounds; ++round) {
    const u64 start = clock64();
    bool ok = true;
    for (u64 i = 0; i < args.offset && ok; ++i)
      ok = to.put_signal(args.window, place, args.window, place, args.bytes);
    if (!__syncthreads_and(ok)) return;
    if (round != 0) posting += clock64() - start;
    if (!__syncthreads_and(threadIdx.x >= ibchan::kWarp || to.flush())) return;
  }
  if (threadIdx.x == 0) report_times(args, posting, first_cycle, first_nanosecond);
}
