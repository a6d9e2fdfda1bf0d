// Each rank applies an activation to its values and sends the results to the next rank. They are computed
// straight into the channel's slots, so no buffer holds them, and one slot travels while the next is filled.
#include <ibchan/ibchan.cuh>

using ibchan::Group;
using ibchan::u32;
using ibchan::u64;

// Mirrors args in main.go.
struct Args {
  ibchan::Comm comm;
  float* out;
  const float* in;
  u64 count;
  float scale, bias;
};

__device__ void compute_and_send(const Args& args, Group group, u64 begin, u64 end) {
  const ibchan::Comm& comm = args.comm;
  ibchan::Sender to(comm, group, (comm.rank + 1) % comm.size, blockIdx.x);
  const u64 per_slot = comm.slot_bytes / sizeof(float);
  for (u64 first = begin; first < end; first += per_slot) {
    // Over nvl this is the peer's own memory, and otherwise what the NIC sends from.
    float* slot = reinterpret_cast<float*>(to.acquire());
    if (slot == nullptr) return;  // The communicator has failed, and Wait says why.
    const u32 n = min(end - first, per_slot);
    for (u32 i = group.rank(); i < n; i += group.size()) {
      slot[i] = fmaxf(args.scale * args.in[first + i] + args.bias, 0);
    }
    to.release(n * sizeof(float));
  }
}

__device__ void receive(const Args& args, Group group, u64 begin, u64 end) {
  const ibchan::Comm& comm = args.comm;
  ibchan::Receiver from(comm, group, (comm.rank + comm.size - 1) % comm.size, blockIdx.x);
  from.recv(args.out + begin, (end - begin) * sizeof(float));
}

// A block takes a share of the values, and the channel of its own number.
extern "C" __global__ void __launch_bounds__(THREADS) layer(const __grid_constant__ Args args) {
  const u64 begin = args.count * blockIdx.x / gridDim.x, end = args.count * (blockIdx.x + 1) / gridDim.x;
  // Each direction has its own warps and barrier. If all ranks sent first, they would stop at full rings.
  constexpr int kHalf = THREADS / 2;
  if (threadIdx.x < kHalf) {
    compute_and_send(args, Group(0, kHalf, 1), begin, end);
  } else {
    receive(args, Group(kHalf, kHalf, 2), begin, end);
  }
}
