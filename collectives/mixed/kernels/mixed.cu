// Runs a rank's schedule, with a block for each channel. host.go is the twin in Go.
//
// This file and those that it includes use only the promised device API.
#include "piece.cuh"

namespace ibchan::kernels {

// A step with its tile, which is so many elements of each shard from `first` on.
struct Task {
  u64 first, seed;
  u32 elements, actions, ends, receives, before, shards[kMaxEnds];
};

static_assert(kThreads == (kWorkers + Stepper<Task>::kControlWarps) * kWarp && kMaxEnds == kWarp);

__device__ inline bool among(u32 actions, Action a) { return (actions & static_cast<u32>(a)) != 0; }

// Goes through a block's steps for a Stepper.
class Steps {
 public:
  __device__ explicit Steps(const Args& args) : args_(args), turn_(first_tile()) {}

  __device__ bool operator()(Task& task, StepEnd& end) {
    const u32 lane = lane_id();
    while (const Step* step = advance()) {
      // All loads come before the first use, since polling keeps L1 empty.
      const u32 actions = static_cast<u32>(step->does) & ~static_cast<u32>(args_.skips);
      const u32 lag = step->lag, ends = step->ends, receives = step->receives, before = step->before;
      const u32 peer = step->peers[lane], shard = step->shards[lane];
      const u64 seed = args_.seed_source ? *args_.seed_source : args_.seed, first = turn_ - lag * stride();
      if (first >= args_.shard) continue;  // Before the first tile, it has wrapped.

      const u32 elements = min(args_.shard - first, u64{args_.tile});
      const u32 width = among(actions, Action::kSendFloat32) ? sizeof(float) : sizeof(BFloat16);
      if (lane < ends) end = {static_cast<int>(peer), lane < receives, elements * width};
      task.shards[lane] = shard;
      if (lane == 0) {
        task.first = first, task.seed = seed, task.elements = elements, task.actions = actions;
        task.ends = ends, task.receives = receives, task.before = before;
      }
      return true;
    }
    return false;
  }

 private:
  // Returns the next step of the schedule, which may have no tile in this turn, or null at the end.
  __device__ const Step* advance() {
    const Pass& pass = args_.passes[gathering_];
    if (index_ == pass.steps) index_ = 0, turn_ += stride();
    if (turn_ >= args_.shard + pass.lag * stride()) {
      if (gathering_ || !args_.gathers || args_.passes[1].steps == 0) return nullptr;
      gathering_ = true, index_ = 0, turn_ = first_tile();
    }
    return reinterpret_cast<const Step*>(args_.steps) + (gathering_ ? args_.passes[0].steps : 0) + index_++;
  }

  __device__ u64 first_tile() const { return u64{args_.tile} * blockIdx.x; }
  __device__ u64 stride() const { return u64{args_.tile} * gridDim.x; }

  const Args& args_;
  u64 turn_;  // Where the tile of a step with no lag starts.
  u32 index_ = 0;
  bool gathering_ = false;
};

// Adds the slots [end, last) of a step, from an element on.
__device__ inline void add_slots(Piece& piece, char* const* slots, u32 end, u32 last, u32 at, bool wide) {
  const auto narrow = [&](u32 i) { return reinterpret_cast<const BFloat16*>(slots[i]) + at; };
#pragma unroll 1
  for (; end < last; ++end) {
    if (wide) {
      piece.add_slot(reinterpret_cast<const float*>(slots[end]) + at);
    } else if (end + 1 < last) {
      piece.add_slots(narrow(end), narrow(end + 1));
      ++end;
    } else {
      piece.add_slot(narrow(end));
    }
  }
}

// Starts a piece of src on its way to L2, so that it comes while the warp is busy with something else.
__device__ inline void prefetch_input(const Args& args, u64 start) {
  constexpr u32 kLineElements = kPieceElements / kWarp;
  const u64 element = start + lane_id() * kLineElements;
  const char* p = args.src + element * (args.narrow_src ? sizeof(BFloat16) : sizeof(float));
  if (element < args.count) prefetch(p);
}

// Makes a piece of one sum, which has the step's ends from `end` to just before `last`.
__device__ inline void move(const Args& args, const Task& task, char* const* slots, u32 end, u32 last,
                            u32 at) {
  const u32 actions = task.actions, shard = task.shards[end], receives = min(task.receives, last);
  const auto does = [&](Action a) { return among(actions, a); };
  const u64 first = task.first + at, start = shard * args.shard + first;
  if (start >= args.count) return;
  float* dst = reinterpret_cast<float*>(args.dst) + (args.gathers ? start : first);

  Piece piece(min(u64{min(task.elements - at, u32{kPieceElements})}, args.count - start));
  const u32 before = end + task.before;
  if (does(Action::kReadSrc) && before != end) prefetch_input(args, start);
  add_slots(piece, slots, end, before, at, does(Action::kReceiveFloat32));
  if (does(Action::kReadSrc) && args.narrow_src) {
    piece.add_buffer(reinterpret_cast<const BFloat16*>(args.src) + start, Cache::stream());
  } else if (does(Action::kReadSrc) || does(Action::kReadDst)) {
    piece.add_buffer(does(Action::kReadDst) ? dst : reinterpret_cast<const float*>(args.src) + start,
                     Cache::stream());
  }
  add_slots(piece, slots, before, receives, at, does(Action::kReceiveFloat32));

  if (does(Action::kDivide)) piece.divide(args.comm.size);
  if (does(Action::kRoundInput) || does(Action::kRoundPartial) || does(Action::kRoundResult)) {
    if (args.stochastic) {
      piece.round_stochastically(task.seed, args.comm.rank, shard, first);
    } else {
      piece.round_to_nearest();
    }
  }

  if (does(Action::kRoundResult)) piece.truncate();
  if (does(Action::kWriteDst)) piece.store_buffer(dst, Cache::stream());
#pragma unroll 1
  for (u32 i = max(end, receives); i < last; ++i) {
    if (does(Action::kSendFloat32)) {
      piece.store_slot(reinterpret_cast<float*>(slots[i]) + at);
    } else {
      piece.store_slot(reinterpret_cast<BFloat16*>(slots[i]) + at);
    }
  }
}

// Deals out the pieces of a step's sums. A piece of the rank's own shard of dst always falls to the same
// warp, since the steps that use it have one sum.
__device__ inline void work(const Args& args, const Task& task, char* const* slots) {
#pragma unroll 1
  for (u32 unit = threadIdx.x / kWarp;; unit += kWorkers) {
    // These are read anew each time, since a move leaves no register to spare.
    const bool separate = among(task.actions, Action::kSeparate);
    const u32 pieces = (task.elements + kPieceElements - 1) / kPieceElements, sums = separate ? task.ends : 1;
    const u32 sum = unit / pieces;
    if (sum >= sums) return;
    move(args, task, slots, sum, separate ? sum + 1 : task.ends, unit % pieces * kPieceElements);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void mixed(const __grid_constant__ Args args) {
  __shared__ Stepper<Task> stepper;
  __shared__ Meter meter;
  const Comm& comm = args.comm;
  enter(comm);
  meter.start(comm);
  const bool ok = stepper.run(
      comm, Group::block(), blockIdx.x, Steps(args),
      [&](const Task& task, char* const* slots) {
        meter.time(comm, Meter::kReducing, [&] { work(args, task, slots); });
      },
      [&] { return blockIdx.x != 0 || agree_among(comm, args.call, args.peers, args.peer_count); });
  meter.end(comm, args.call, gridDim.x, kWorkers, ok);
}

}  // namespace ibchan::kernels
