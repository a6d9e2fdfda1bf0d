// Grouped sends and receives. A block drives one channel, and its groups each take some of the peers.
#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

constexpr int kMaxTransfers = 96;

// These mirror gpu_transfer.go.
struct Transfer {
  char* data;
  u64 bytes;
  // The type's name. If the peer is this rank, the address to copy from.
  u64 type;
  u32 peer;
  unsigned char group, element_bytes;
  bool receives;
};

struct Args {
  Comm comm;
  Fingerprint call;
  u32 agrees, count, groups, padding;
  Transfer transfers[kMaxTransfers];
};
static_assert(sizeof(Args) == 3208);

// Calls move(offset, bytes) on this channel's tiles.
template <class Move>
__device__ inline bool each_tile(const Comm& comm, u64 total, Move move) {
  const u64 share = (total + comm.channels * kCopyBytes - 1) / (comm.channels * kCopyBytes) * kCopyBytes;
  const u64 tile = min(share, u64{comm.slot_bytes});
  for (u64 offset = blockIdx.x * tile; offset < total; offset += comm.channels * tile) {
    if (!move(offset, min(tile, total - offset))) return false;
  }
  return true;
}

__device__ inline void release(Sender& to, u32 bytes) { to.release(bytes); }
__device__ inline void release(Receiver& from, u32) { from.release(); }

// Takes the next slot of an end, and has move(slot) fill or read it.
template <class End, class Move>
__device__ inline bool pass(const Comm& comm, End& end, Meter& meter, u32 bytes, Move move) {
  auto* slot = end.acquire();
  if (slot == nullptr) return false;
  meter.time(comm, Meter::kCopying, [&] { move(slot); });
  release(end, bytes);
  return true;
}

__device__ inline bool carry(const Comm& comm, Meter& meter, Group group, const Transfer& t) {
  if (t.peer == comm.rank) {
    return each_tile(comm, t.bytes, [&](u64 offset, u64 bytes) {
      meter.time(comm, Meter::kCopying, [&] {
        copy(group, t.data + offset, reinterpret_cast<const char*>(t.type) + offset, bytes);
      });
      return true;
    });
  }
  const Label label = {t.bytes / t.element_bytes, t.type};
  if (t.receives) {
    Receiver from(comm, group, t.peer, blockIdx.x);
    return (blockIdx.x != 0 || from.expect(label)) && each_tile(comm, t.bytes, [&](u64 offset, u64 bytes) {
             return pass(comm, from, meter, bytes,
                         [&](const char* slot) { copy(group, t.data + offset, slot, bytes); });
           });
  }
  Sender to(comm, group, t.peer, blockIdx.x);
  return (blockIdx.x != 0 || to.announce(label)) && each_tile(comm, t.bytes, [&](u64 offset, u64 bytes) {
           return pass(comm, to, meter, bytes,
                       [&](char* slot) { copy(group, slot, t.data + offset, bytes); });
         });
}

extern "C" __global__ __launch_bounds__(512) void transfer(const __grid_constant__ Args args) {
  __shared__ Meter meter;
  enter(args.comm);
  meter.start(args.comm);
  bool ok = true;
  // The call is compared before any group of the block counts a label.
  if (args.agrees && blockIdx.x == 0)
    ok = __syncthreads_and(threadIdx.x >= kWarp || agree(args.comm, args.call));
  const u32 threads = blockDim.x / args.groups, mine = threadIdx.x / threads;
  const Group group(mine * threads, threads, 1 + mine);
#pragma unroll 1
  for (u32 i = 0; ok && i < args.count; ++i) {
    ok = args.transfers[i].group != mine || carry(args.comm, meter, group, args.transfers[i]);
  }
  meter.end(args.comm, args.call, gridDim.x, blockDim.x / kWarp, ok);
}

}  // namespace ibchan::kernels
