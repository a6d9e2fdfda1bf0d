// A user's source that uses every promised name. It is only compiled. Later releases may add to it, but what
// is here must go on compiling as it is.
#include <ibchan/ibchan.cuh>

static_assert(IBCHAN_DEVICE_VERSION >= 1);

using ibchan::Cache;
using ibchan::Group;
using ibchan::Meter;
using ibchan::u32;
using ibchan::u64;

struct Args {
  ibchan::Comm comm;
  ibchan::Window window;
  ibchan::Fingerprint call;
  char* dst;
  const char* src;
  const u32* peers;
  u64 bytes;
};

extern "C" __global__ void ends(const __grid_constant__ Args args) {
  const ibchan::Comm& comm = args.comm;
  const ibchan::Window& w = args.window;
  const Group group = Group::block();
  if (!group.all(group.warp() != 0 || ibchan::agree(comm, args.call, args.peers, 1))) return;
  ibchan::Sender to(comm, group, (comm.rank + 1) % comm.size, comm.channels - 1);
  ibchan::Receiver from(comm, group, (comm.rank + 1) % comm.size, comm.channels - 1);

  const ibchan::Label label = {args.bytes, 'x'};
  const auto negate = [&](char* out, const char* in, u64, u32 bytes) {
    for (u32 i = group.rank(); i < bytes; i += group.size()) out[i] = -in[i];
  };
  bool ok = to.announce(label) && from.expect({label.count, label.type}) &&
            to.send(args.src, comm.depth * comm.slot_bytes) && from.recv(args.dst, args.bytes) &&
            from.forward(to, args.bytes) && from.forward(to, args.bytes, negate);
  ok = ok && to.put(w, 0, w, 0, w.bytes) && to.signal() && to.put_signal(w, 0, w, 0, w.bytes) && to.flush() &&
       from.wait() && from.wait(1);
  ok = ok && to.get(w, 0, w, 0, w.bytes);
  if (!ok) return;

  char* out = to.acquire();
  const char* in = from.acquire();
  if (out == nullptr || in == nullptr) return;
  ibchan::copy(group, out, in, comm.slot_bytes);
  to.release(comm.slot_bytes);
  from.release();
  group.sync();
  if (group.leader()) *ibchan::data(comm, w) = ibchan::failed(comm);
}

extern "C" __global__ void pipeline(const __grid_constant__ Args args) {
  __shared__ ibchan::Pipeline pipeline;
  __shared__ Meter meter;
  const ibchan::Comm& comm = args.comm;
  const Group group(0, blockDim.x, 1);
  ibchan::enter(comm);
  meter.start(comm);
  const ibchan::Tiles tiles = {0, comm.slot_bytes, args.bytes, comm.slot_bytes};
  const auto work = [&](ibchan::Worker& worker, ibchan::Step step) {
    const Meter::Phase phase = step.offset == tiles.first ? Meter::kCopying : Meter::kReducing;
    meter.time(comm, phase, [&] {
      worker.each(step.bytes / ibchan::kCopyBytes, [&](u32 unit) {
        const u32 pos = unit * ibchan::kCopyBytes;
        ibchan::warp_copy(step.slots[1] + pos, Cache::keep(), args.src + pos, Cache::stream(),
                          ibchan::kCopyBytes);
      });
    });
  };
  const auto idle = [](ibchan::Worker&, ibchan::Step) {};
  const bool ok = pipeline.send(comm, group, 0, tiles, work) && pipeline.recv(comm, group, 0, tiles, idle) &&
                  pipeline.recv(comm, group, 0, tiles, idle, [&] { return ibchan::agree(comm, args.call); });
  *args.dst = tiles.bytes_at(tiles.total - tiles.stride) == tiles.bytes;
  meter.end(comm, args.call, 1, group.warps() - ibchan::Pipeline::kControlWarps, ok);
}

struct Targets {
  char* dst;

  template <class Write>
  __device__ void operator()(Write write) const {
    write(dst, Cache::keep());
  }
};

extern "C" __global__ void moves(const __grid_constant__ Args args) {
  const Cache cache = {__shfl_sync(ibchan::kAllLanes, Cache::stream().policy, 0)};
  const u32 pos = ibchan::lane_id() * sizeof(uint4), bytes = ibchan::kWarp * sizeof(uint4);
  char* dst = ibchan::opaque(args.dst + pos);
  ibchan::prefetch(args.src);
  ibchan::store(dst, ibchan::load<uint4>(args.src + pos, cache), cache);
  ibchan::store(dst, ibchan::shifted({}, {}, ibchan::misalignment(args.src)), cache);
  ibchan::store(dst, ibchan::load<float>(args.src + pos, cache), cache);
  const u32 done = ibchan::warp_multicast(args.window, 0, args.src, bytes);
  ibchan::warp_broadcast(args.src + done, cache, bytes - done, args.dst, Targets{args.dst});
  const ibchan::Worker worker(0, 1);
  *dst = worker.index() + worker.first() + worker.count();
}

extern "C" __global__ void shared(const __grid_constant__ Args args) {
  const ibchan::Window& w = args.window;
  const u64 at = threadIdx.x * args.bytes;
  ibchan::SharedSender to(args.comm, (args.comm.rank + 1) % args.comm.size, 0);
  *args.dst = to.put(w, at, w, at, args.bytes) && to.signal() && to.put_signal(w, at, w, at, args.bytes) &&
              to.flush();
}

extern "C" __global__ void mapped(const __grid_constant__ Args args) {
  const int next = (args.comm.rank + 1) % args.comm.size;
  const volatile char* theirs = ibchan::mapped_data(args.comm, args.window, next);
  *args.dst = theirs != nullptr && ibchan::poll_until(args.comm, next, [&] { return *theirs != 0; });
}

extern "C" __global__ void steps(const __grid_constant__ Args args) {
  __shared__ ibchan::Stepper<u32> stepper;
  const ibchan::Comm& comm = args.comm;
  const Group group = Group::block();
  u32 made = 0;
  const auto next = [&](u32& task, ibchan::StepEnd& end) {
    task = made;
    if (ibchan::lane_id() == 0) end.peer = 1, end.receives = made == 1, end.bytes = comm.slot_bytes;
    return made++ < 2;
  };
  const auto work = [&](const u32& task, char* const* slots) {
    if (task == 0 && group.warp() < group.warps() - stepper.kControlWarps) slots[0][group.rank()] = 0;
  };
  const auto check = [&] { return ibchan::agree_among(comm, args.call, args.peers, 1); };
  *args.dst = stepper.run(comm, group, 0, next, work, check);
}

extern "C" __global__ void aborts(const __grid_constant__ Args args) {
  if (args.bytes == 0) ibchan::abort(args.comm, "there is nothing");
  if (args.bytes % 2 != 0) ibchan::abort(args.comm, "{} is not {} times {}", args.bytes, 2, args.bytes / 2);
}

extern "C" __global__ void packets(const __grid_constant__ Args args) {
  using Ring = ibchan::PacketRing<2>;
  const int other = 1 - args.comm.rank;
  if (args.window.bytes < Ring::kBytes || !ibchan::agree_mapped(args.comm, args.call)) return;
  Ring(ibchan::mapped_data(args.comm, args.window, other)).send(0, {threadIdx.x});
  const Ring own(ibchan::data(args.comm, args.window));
  own.receive<1>(args.comm, 0, 1, [&](int) { return other; }, [&](int, uint4 data) { *args.dst = data.x; });
  ibchan::admit_next();
}
